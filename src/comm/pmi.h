/* The few lines of PMI-1, the text protocol between an MPI process and its launcher, that are said to Hydra
 * outside MPI. */
#pragma once

#include "base/error.h"

/* A number that Hydra has put in the environment, or -1. */
int pmi_variable(const char *name);

/* This process's line to Hydra, or -1 if Hydra did not start it. */
int pmi_line(void);

/* Hydra overlooks the end of a process that has not greeted it, and leaves the others in MPI_Init for good.
 */
bool pmi_greet(int line, ud_error *error);

/* Returns once every rank of every host has called it. */
bool pmi_barrier(int line, ud_error *error);

/* Closes the line, after which the end of this process is no failure. */
void pmi_take_leave(int line);
