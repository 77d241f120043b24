# The MPI module, which is loaded only when there is more than one rank.
