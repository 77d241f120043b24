#pragma once

/* Overwrites the USER:PASSWORD of each address in a message, in place. Flags, requests and libraries all
 * bring addresses into messages, so errors and the log do this for everyone. */
void credentials_hide(char *message);
