#pragma once

#include "engine.h"

namespace arh {

bool add_decode_type(PyObject* module);  // `_core.Decode`

}  // namespace arh
