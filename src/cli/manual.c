#include "cli/manual.h"

#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/help.h"

static const char opening[] = ".TH UPDRAFT 1 \"\" \"Updraft " UPDRAFT_VERSION "\" \"User Commands\"\n"
                              ".ad l\n"
                              ".nh\n"
                              ".SH NAME\n"
                              "updraft \\- run and serve language models\n"
                              ".SH SYNOPSIS\n"
                              ".B updraft\n"
                              ".IR COMMAND \" [\" MODEL \"] [\" FLAGS ]\n"
                              ".SH DESCRIPTION\n"
                              "Updraft runs Hugging Face checkpoints on CPUs, Ascend NPUs and NVIDIA GPUs.\n"
                              "It takes SGLang's flags, and speaks its HTTP API and OpenAI's.\n"
                              ".PP\n"
                              ".I MODEL\n"
                              "is a folder or a Hugging Face hub id, and stands for\n"
                              ".BR \\-\\-model\\-path .\n"
                              "A flag may be cut to any unique prefix, and its value follows a space or =.\n"
                              "A whole number may end in k, M, G, T, Ki, Mi, Gi or Ti.\n"
                              "SGLang's other flags are either inert or refused by name;\n"
                              ".B \\-\\-help\\-all\n"
                              "lists them.\n";

static const char closing[] =
    ".SH ENVIRONMENT\n"
    ".TP\n.BR HF_HOME \", \" HF_HUB_CACHE\n"
    "Where downloads are kept, instead of\n.IR \\(ti/.cache/huggingface .\n"
    ".TP\n.B HF_TOKEN\nThe token for gated and private models.\n"
    ".TP\n.B HF_ENDPOINT\nA mirror of the hub.\n"
    ".TP\n.B HF_HUB_OFFLINE\nIf true, only what is downloaded already is used.\n"
    ".TP\n.BR SSL_CERT_FILE \", \" SSL_CERT_DIR\nCA certificates, instead of the system's.\n"
    ".SH EXIT STATUS\n"
    "0 on success, 2 for a mistake in the flags or the config file, and 1 for any other failure.\n"
    ".SH EXAMPLES\n"
    ".EX\n"
    "updraft serve HuggingFaceTB/SmolLM2\\-135M\\-Instruct \\-\\-port 30000\n"
    "updraft generate ./my\\-model \\-\\-prompt \"Once upon a time\"\n"
    ".EE\n"
    ".SH SEE ALSO\n"
    "The full manual is in\n.I share/doc/updraft\nunder the installation's prefix.\n";

/* Roff would make these into hyphens, quotes and accents, which a shell does not take. */
static void print_escaped(ud_text text) {
    static const char special[] = "-\\'`^~";
    static const char *const escapes[] = {"\\-", "\\e", "\\(aq", "\\(ga", "\\(ha", "\\(ti"};
    for (size_t i = 0; i < text.length; i++) {
        const char *found = strchr(special, text.data[i]);
        if (found)
            fputs(escapes[found - special], stdout);
        else
            putchar(text.data[i]);
    }
}

static void print_between(const char *before, const char *text, const char *after) {
    fputs(before, stdout);
    print_escaped((ud_text){text, strlen(text)});
    fputs(after, stdout);
}

/* The escape keeps a leading dot from being read as a request. */
static void print_line(const char *text) {
    print_between("\\&", text, "\n");
}

static bool print_flag(const struct flag *flag, ud_error *error) {
    print_between(".TP\n\\fB\\-\\-", flag->name, "\\fR");
    const char *aliases = flag->aliases;
    for (ud_text alias; (alias = flag_next_word(&aliases, " ")).length;) {
        fputs(", \\fB\\-\\-", stdout);
        print_escaped(alias);
        fputs("\\fR", stdout);
    }
    if (help_value_name(flag)) print_between(" \\fI", help_value_name(flag), "\\fR");
    putchar('\n');

    struct buffer text = {0};
    help_describe(flag, flag->initial, &text);
    if (help_is_quieter(flag)) buffer_append_string(&text, " Outside serve: " QUIET_LOG_LEVEL ".");
    const bool described = !text.failed || FAIL_MEMORY(error, "the manual");
    if (described) print_line(buffer_string(&text));
    buffer_free(&text);
    return described;
}

static bool print_flags(const struct flag *flags, size_t count, bool with_headings, ud_error *error) {
    const char *group = "";
    for (size_t i = 0; i < count; i++) {
        if (flags[i].use != FLAG_APPLIED) continue;
        if (with_headings && strcmp(group, flags[i].group) != 0) {
            group = flags[i].group;
            print_between(".SS ", group, "\n");
            if (group == settings_server_group) print_line("Only serve applies these.");
        }
        if (!print_flag(&flags[i], error)) return false;
    }
    return true;
}

static bool print_commands(ud_error *error) {
    puts(".SH COMMANDS");
    for (size_t i = 0; i < command_count; i++) {
        const struct command *command = commands[i];
        print_between(".SS updraft ", command->name, " ");
        print_between("", command->usage, "\n");
        print_line(command->summary);
        if (command->samples) print_line("It also takes the SAMPLING FLAGS.");
        if (!print_flags(command->flags, command->flag_count, false, error)) return false;
    }
    for (const struct help_topic *topic = help_topics; topic->name; topic++) {
        print_between(".SS updraft ", topic->name, "");
        print_between("", topic->usage, "\n");
        print_line(topic->summary);
    }
    return true;
}

bool manual_print(ud_error *error) {
    struct invocation unused = {0};
    struct flag_set sets[MAX_FLAG_SETS];
    const struct flag_set sampling = sampling_flags(&unused.sampling);
    const size_t set_count = command_flag_sets(&serve_command, &unused, sets);

    fputs(opening, stdout);
    if (!print_commands(error)) return false;
    puts(".SH SAMPLING FLAGS");
    if (!print_flags(sampling.flags, sampling.count, false, error)) return false;
    puts(".SH FLAGS OF EVERY COMMAND");
    for (size_t i = 1; i < set_count; i++)
        if (!print_flags(sets[i].flags, sets[i].count, true, error)) return false;
    fputs(closing, stdout);
    return true;
}
