#include "cli/completion.h"

#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/help.h"

/* ---- The scripts ---- */

/* Bash has made three words of --flag=value, and leaves a tilde in the program's name. */
static const char bash_script[] =
    "# Completion of updraft for bash.\n"
    "_updraft() {\n"
    "    local word kind words=()\n"
    "    for word in \"${COMP_WORDS[@]:1:COMP_CWORD-1}\"; do [[ $word == = ]] || words+=(\"$word\"); done\n"
    "    COMPREPLY=()\n"
    "    {\n"
    "        read -r kind\n"
    "        while IFS=$'\\t' read -r word _; do COMPREPLY+=(\"$word\"); done\n"
    "    } < <(\"${1/#\\~\\//$HOME/}\" __complete \"${words[@]}\" \"$2\" 2>/dev/null)\n"
    "    case $kind in\n"
    "    files) compopt -o default ;;\n"
    "    folders) compopt -o dirnames ;;\n"
    "    esac\n"
    "}\n"
    "complete -F _updraft updraft\n";

/* It works both as a file on fpath and when it is sourced. */
static const char zsh_script[] =
    "#compdef updraft\n"
    "_updraft() {\n"
    "    local -a typed lines\n"
    "    typed=(\"${(@Q)words[2,CURRENT-1]}\")\n"
    "    if compset -P 1 '--*='; then typed+=(\"${IPREFIX%=}\"); fi\n"
    "    lines=(${(f)\"$(${~words[1]} __complete \"${typed[@]}\" \"$PREFIX\" 2>/dev/null)\"})\n"
    "    case $lines[1] in\n"
    "    files) _files ;;\n"
    "    folders) _files -/ ;;\n"
    "    *)\n"
    "        lines=(${${lines[2,-1]%$'\\t'}/$'\\t'/:})\n"
    "        _describe updraft lines\n"
    "        ;;\n"
    "    esac\n"
    "}\n"
    "if [[ $funcstack[1] == _updraft ]]; then _updraft \"$@\"; else compdef _updraft updraft; fi\n";

static const char fish_script[] =
    "# Completion of updraft for fish.\n"
    "function __updraft_complete\n"
    "    set -l words (commandline -opc)\n"
    "    set -l current (commandline -ct)\n"
    "    set -l prefix ''\n"
    "    if set -l parts (string match -r -- '^(--[^=]+)=(.*)' \"$current\")\n"
    "        set -a words $parts[2]\n"
    "        set prefix $parts[2]=\n"
    "        set current $parts[3]\n"
    "    end\n"
    "    set -l program (string replace -r -- '^~/' $HOME/ $words[1])\n"
    "    set -l lines ($program __complete $words[2..] \"$current\" 2>/dev/null)\n"
    "    switch \"$lines[1]\"\n"
    "        case files\n"
    "            set lines (complete -C \"__updraft_files $current\")\n"
    "        case folders\n"
    "            set lines (__fish_complete_directories \"$current\")\n"
    "        case '*'\n"
    "            set -e lines[1]\n"
    "    end\n"
    "    string join -- \\n $prefix$lines\n"
    "end\n"
    "complete -c updraft -f -a '(__updraft_complete)'\n";

static const struct shell {
    const char *name, *script;
} shells[] = {{"bash", bash_script}, {"zsh", zsh_script}, {"fish", fish_script}};

bool completion_print_script(char *const *arguments, ud_error *error) {
    for (size_t i = 0; arguments[0] && !arguments[1] && i < COUNT_OF(shells); i++) {
        if (strcmp(arguments[0], shells[i].name) != 0) continue;
        fputs(shells[i].script, stdout);
        return true;
    }
    return FAIL(error, UD_ERR_INVALID,
                "completion takes one of bash, zsh or fish, as in: source <(updraft completion bash)");
}

/* ---- The candidates ---- */

static bool is_flag(const char *word) {
    return strncmp(word, "--", 2) == 0;
}

static ud_text text_of(const char *string) {
    return (ud_text){string, strlen(string)};
}

/* Offers `dashes` and `word` as one, if that starts with what was typed. Its meaning is cut to a sentence. */
static void offer(const char *typed, const char *dashes, ud_text word, const char *meaning) {
    char candidate[FLAG_MAX_NAME_LENGTH + sizeof "--"];
    snprintf(candidate, sizeof candidate, "%s%.*s", dashes, (int)word.length, word.data);
    if (strncmp(candidate, typed, strlen(typed)) != 0) return;
    const char *stop = strstr(meaning, ". ");
    printf("%s\t%.*s\n", candidate, (int)(stop ? (size_t)(stop + 1 - meaning) : strlen(meaning)), meaning);
}

static void offer_commands(const char *typed) {
    for (size_t i = 0; i < command_count; i++)
        offer(typed, "", text_of(commands[i]->name), commands[i]->summary);
}

static void offer_first_words(const char *typed) {
    offer_commands(typed);
    for (const struct help_topic *topic = help_topics; topic->name; topic++)
        if (typed[0] == '-' || !is_flag(topic->name)) offer(typed, "", text_of(topic->name), topic->summary);
}

/* An alias is offered only where the name does not fit, so that --tp-s and --tensor-p both end in one word.
 */
static void offer_flags(const struct command *command, const struct flag_set *set, const char *typed) {
    const char *stem = typed + MIN(strspn(typed, "-"), 2);
    for (const struct flag *flag = set->flags; flag && flag < set->flags + set->count; flag++) {
        if (!command_applies(command, flag)) continue;
        const char *aliases = flag->aliases;
        ud_text name = text_of(flag->name);
        while (name.length && strncmp(name.data, stem, strlen(stem)) != 0)
            name = flag_next_word(&aliases, " ");
        if (name.length) offer(typed, "--", name, flag->help ? flag->help : "");
    }
}

static void offer_values(const struct flag *flag, const char *typed) {
    const char *name = flag->value_name ? flag->value_name : "", *choices = flag->choices;
    if (strcmp(name, "FILE") == 0 || strcmp(name, "MODEL") == 0)
        puts("files");
    else if (strncmp(name, "FOLDER", strlen("FOLDER")) == 0)
        puts("folders");
    else
        puts("words");
    for (ud_text choice; (choice = flag_next_word(&choices, " ")).length;)
        offer(typed, "", (ud_text){choice.data, strcspn(choice.data, "= ")}, "");
}

/* The flag whose value would follow these words, or NULL. */
static const struct flag *awaiting_flag(const struct flag_set *sets, size_t set_count, char *const *words,
                                        size_t count) {
    size_t end = count;
    while (end && !is_flag(words[end - 1])) end--;
    struct flag_match match;
    ud_error unknown;
    if (!end || !flag_find(sets, set_count, words[end - 1] + 2, strlen(words[end - 1] + 2), &match, &unknown))
        return NULL;
    const enum flag_type type = match.flag->type;
    return type == FLAG_LIST || (type != FLAG_SWITCH && end == count) ? match.flag : NULL;
}

static void offer_arguments(const struct command *command, char *const *words, size_t count,
                            const char *typed) {
    struct invocation unused = {0};
    struct flag_set sets[MAX_FLAG_SETS];
    const size_t set_count = command_flag_sets(command, &unused, sets);
    const struct flag *flag = awaiting_flag(sets, set_count, words, count);
    if (typed[0] == '-') {
        puts("words");
        for (size_t i = 0; i < set_count; i++) offer_flags(command, &sets[i], typed);
    } else if (flag) {
        offer_values(flag, typed);
    } else {
        puts("files");
    }
}

void completion_print_candidates(char *const *words) {
    size_t finished = 0;
    while (words[finished] && words[finished + 1]) finished++;
    const char *typed = words[finished] ? words[finished] : "";
    const struct command *command = finished ? command_find(words[0]) : NULL;
    if (command) {
        offer_arguments(command, words + 1, finished - 1, typed);
        return;
    }
    puts("words");
    if (finished == 0)
        offer_first_words(typed);
    else if (finished == 1 && strcmp(words[0], "help") == 0)
        offer_commands(typed);
    else if (finished == 1 && strcmp(words[0], "completion") == 0)
        for (size_t i = 0; i < COUNT_OF(shells); i++) offer(typed, "", text_of(shells[i].name), "");
}
