/* Verifies trees in SGLang's form, where a node links to its first child and its next sibling. The sizes have
 * been checked, and the arrays exist and do not overlap. What they hold is checked here, before any write. */
#pragma once

#include "updraft/speculation.h"

bool linked_trees_verify(const ud_draft_trees *trees, const int64_t *target_predict, ud_error *error);
bool linked_trees_sample(const ud_draft_trees *trees, const ud_tree_sampling *sampling, ud_error *error);
