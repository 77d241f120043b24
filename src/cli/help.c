#include "cli/help.h"

#include <stdio.h>
#include <string.h>

enum { HELP_COLUMN = 32, LINE_WIDTH = 100 };

void help_print_overview(const struct command *const *commands, size_t count) {
    puts("Updraft runs and serves language models.\n\nUsage: updraft COMMAND [MODEL] [FLAGS]\n\nCommands:");
    for (size_t i = 0; i < count; i++) printf("  %-12s %s\n", commands[i]->name, commands[i]->summary);
    puts("\nMODEL is a folder or a Hugging Face hub id.\n"
         "updraft COMMAND --help shows a command's flags, and updraft --version the version.");
}

/* Prints words in the second column, on a line that has reached `column`. */
static void print_wrapped(int column, const char *text) {
    if (column + 2 > HELP_COLUMN) column = LINE_WIDTH;
    for (ud_text word; (word = flag_next_word(&text, " ")).length;) {
        if (column + 1 + (int)word.length > LINE_WIDTH) {
            putchar('\n');
            column = 0;
        }
        column += printf("%*s%.*s", MAX(HELP_COLUMN - column, 1), "", (int)word.length, word.data);
    }
    putchar('\n');
}

static const char *value_name(const struct flag *flag) {
    static const char *const names[] = {
        [FLAG_INTEGER] = "N", [FLAG_REAL] = "X",        [FLAG_TEXT] = "TEXT",    [FLAG_CHOICE] = "NAME",
        [FLAG_JSON] = "JSON", [FLAG_LIST] = "VALUE...", [FLAG_REPEATED] = "TEXT"};
    return flag->value_name ? flag->value_name : names[flag->type];
}

static void print_flag(const struct flag *flag, const char *initial) {
    int column = printf("  --%s", flag->name);
    const char *aliases = flag->aliases;
    for (ud_text alias; (alias = flag_next_word(&aliases, " ")).length;)
        column += printf(", --%.*s", (int)alias.length, alias.data);
    if (value_name(flag)) column += printf(" %s", value_name(flag));

    struct buffer text = {0};
    if (flag->help) buffer_append_string(&text, flag->help);
    if (flag->choices) {
        buffer_append_string(&text, " Takes ");
        flag_describe_choices(flag, &text);
        buffer_append_byte(&text, '.');
    }
    if (initial) buffer_printf(&text, " Default: %s.", initial);
    print_wrapped(column, buffer_string(&text));
    buffer_free(&text);
}

static void print_flags(const struct command *command, const struct flag_set *set, enum flag_use use,
                        bool everything) {
    static const char *const headings[] = {[FLAG_APPLIED] = "\n%s:\n",
                                           [FLAG_INERT] = "\nInert (%s):\n",
                                           [FLAG_REFUSED] = "\nRefused unless at the default (%s):\n"};
    const char *group = "";
    for (size_t i = 0; i < set->count; i++) {
        const struct flag *flag = &set->flags[i];
        bool relevant = use == FLAG_APPLIED && (command->serves || flag->group != settings_server_group);
        if (flag->use != use || !(relevant || everything)) continue;
        if (strcmp(group, flag->group) != 0) printf(headings[use], group = flag->group);
        bool quieter = !command->serves && strcmp(flag->name, "log-level") == 0;
        print_flag(flag, quieter ? QUIET_LOG_LEVEL : flag->initial);
    }
}

void help_print(const struct command *command, const struct flag_set *sets, size_t set_count,
                bool everything) {
    printf("%s\n\nUsage: updraft %s %s\n", command->summary, command->name, command->usage);
    for (enum flag_use use = FLAG_APPLIED; use <= FLAG_REFUSED; use++)
        for (size_t i = 0; i < set_count; i++) print_flags(command, &sets[i], use, everything);
    puts("\nMODEL stands for --model-path. A flag may be cut to any unique prefix. N may end in k, M, Ki or "
         "Mi.");
}
