/* Unicode's normalization form C. Any thread may call it. */
#pragma once

#include "lib/text/tokenizer/rewrite.h"

/* Makes the edits that bring the whole source into NFC. */
void nfc_rewrite(rewrite *edits);
