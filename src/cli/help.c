#include "cli/help.h"

#include <stdio.h>
#include <string.h>

#include "cli/commands.h"

enum { HELP_COLUMN = 32, LINE_WIDTH = 100 };

const struct help_topic help_topics[] = {
    {"completion", " bash|zsh|fish", "Print a shell's completion script."},
    {"manual", "", "Print the man page, for man -l - to show."},
    {"help", " [COMMAND]", "List the commands, or one command's flags."},
    {"--help", "", "List the commands."},
    {"--version", "", "Print the version."},
    {0},
};

bool help_is_topic(const char *name) {
    for (const struct help_topic *topic = help_topics; topic->name; topic++)
        if (strcmp(name, topic->name) == 0) return true;
    return false;
}

void help_print_overview(void) {
    puts("Updraft runs and serves language models.\n\nUsage: updraft COMMAND [MODEL] [FLAGS]\n\nCommands:");
    for (size_t i = 0; i < command_count; i++)
        printf("  %-12s %s\n", commands[i]->name, commands[i]->summary);
    puts("\nMODEL is a folder or a Hugging Face hub id.\n"
         "updraft COMMAND --help shows a command's flags, and updraft --version the version.\n"
         "updraft completion bash|zsh|fish prints a completion script, and updraft manual the man page.");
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

const char *help_value_name(const struct flag *flag) {
    static const char *const names[] = {
        [FLAG_INTEGER] = "N", [FLAG_REAL] = "X",        [FLAG_TEXT] = "TEXT",    [FLAG_CHOICE] = "NAME",
        [FLAG_JSON] = "JSON", [FLAG_LIST] = "VALUE...", [FLAG_REPEATED] = "TEXT"};
    return flag->value_name ? flag->value_name : names[flag->type];
}

void help_describe(const struct flag *flag, const char *initial, struct buffer *text) {
    if (flag->help) buffer_append_string(text, flag->help);
    if (flag->choices) {
        buffer_append_string(text, " Takes ");
        flag_describe_choices(flag, text);
        buffer_append_byte(text, '.');
    }
    if (initial) buffer_printf(text, " Default: %s.", initial);
}

bool help_is_quieter(const struct flag *flag) {
    return strcmp(flag->name, "log-level") == 0;
}

static void print_flag(const struct flag *flag, const char *initial) {
    int column = printf("  --%s", flag->name);
    const char *aliases = flag->aliases;
    for (ud_text alias; (alias = flag_next_word(&aliases, " ")).length;)
        column += printf(", --%.*s", (int)alias.length, alias.data);
    if (help_value_name(flag)) column += printf(" %s", help_value_name(flag));

    struct buffer text = {0};
    help_describe(flag, initial, &text);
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
        if (flag->use != use || !(command_applies(command, flag) || everything)) continue;
        if (strcmp(group, flag->group) != 0) printf(headings[use], group = flag->group);
        bool quieter = !command->serves && help_is_quieter(flag);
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
