/* What weft adds to the libfabric API. See fi_weft(7). */
#ifndef FI_EXT_WEFT_H
#define FI_EXT_WEFT_H

#endif
