#include "backends/cpu/cpu.h"
