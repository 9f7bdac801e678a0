// Compiled once per instruction set, with S2_ISA as its name. Everything but the table has internal linkage.
#include "add_norm.h"
#include "attention.h"
#include "block_sparse_attention.h"
#include "combine.h"
#include "gated_conv.h"
#include "gelu.h"
#include "int8.h"
#include "linear.h"
#include "linear_int8.h"
#include "norm_rope.h"
#include "rotate.h"
#include "swiglu.h"

namespace s2 {
const Kernels S2_ISA = {combine, gelu,      swiglu, add_norm,    norm_rope, linear,     attention,
                        to_int8, from_int8, peaks,  linear_int8, rotate,    gated_conv, block_sparse_attention};
}
