"""The private name of NVML's Python bindings that tflaunch relies on."""

from tflaunch.inside.compat.target import Target

# Every call of a binding looks its C function up here, so a patch also reaches names that are already imported.
# Up to 11.5, the `pynvml` distribution was a package.
FIND_FUNCTION = {
    "pynvml": Target("pynvml.nvml:_nvmlGetFunctionPointer", "pynvml:_nvmlGetFunctionPointer", parameters="name"),
    "py3nvml": Target("py3nvml.py3nvml:_nvmlGetFunctionPointer", parameters="name"),
}
