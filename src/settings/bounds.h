/* Bounds that a flag shares with code below the engine, which can then be built without a JSON library. */
#pragma once

enum { MAX_NO_REPEAT_NGRAM = 1024 };
