/* Shell completion. The scripts only ask the program, so they never fall behind its flags. */
#pragma once

#include "base/error.h"

/* Prints the script for bash, zsh or fish. `arguments` must be just the shell's name. */
bool completion_print_script(char *const *arguments, ud_error *error);

/* Takes the words that follow the program's name, the last of them unfinished, with --flag=value as two.
 * Prints "files", "folders" or "words". After the last come the candidates, one a line: a word, a tab, and
 * what it means. */
void completion_print_candidates(char *const *words);
