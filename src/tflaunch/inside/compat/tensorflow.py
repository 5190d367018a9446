"""Every private name of TensorFlow that tflaunch relies on. Importing this does not import TensorFlow."""

from __future__ import annotations

import random
import sys
from collections.abc import Sequence

from tflaunch.inside.compat.protocols import Context, Device, Strategy
from tflaunch.inside.compat.target import Target

_CONTEXT = "tensorflow.python.eager.context"
CURRENT_CONTEXT = Target(f"{_CONTEXT}:context", parameters="")
EAGER_MODE = Target(f"{_CONTEXT}:eager_mode", parameters="")
LIST_PHYSICAL_DEVICES = Target(f"{_CONTEXT}:Context._initialize_physical_devices", parameters="self")
START_RUNTIME = Target(f"{_CONTEXT}:Context.ensure_initialized", parameters="self")
CONTEXT_CONFIG = Target(f"{_CONTEXT}:Context.config", parameters="self")
SET_GROWTH = Target(f"{_CONTEXT}:Context.set_memory_growth", parameters="self dev enable")
SET_VISIBLE = Target(f"{_CONTEXT}:Context.set_visible_devices", parameters="self devices")
SET_LOGICAL = Target(f"{_CONTEXT}:Context.set_logical_device_configuration", parameters="self dev virtual_devices")
GET_LOGICAL = Target(f"{_CONTEXT}:Context.get_logical_device_configuration", parameters="self dev")
PHYSICAL_DEVICES = Target(f"{_CONTEXT}:Context._physical_devices", on_instances=True)
GROWTH_BY_DEVICE = Target(f"{_CONTEXT}:Context._memory_growth_map", on_instances=True)
RUNTIME_HANDLE = Target(f"{_CONTEXT}:Context._context_handle", on_instances=True)
GLOBAL_SEED = Target(f"{_CONTEXT}:Context._seed", on_instances=True)
OPERATION_SEEDS = Target(f"{_CONTEXT}:Context._rng", on_instances=True)

NEW_SESSION = Target("tensorflow.python.client.session:BaseSession.__init__", parameters="self target graph config")
LIST_LOCAL_DEVICES = Target("tensorflow.python.client.device_lib:list_local_devices", parameters="session_config")
NEW_GRAPPLER_CLUSTER = Target("tensorflow.python.grappler.cluster:Cluster.__init__", parameters="self")
MAKE_SERVER_DEF = Target("tensorflow.python.training.server_lib:_make_server_def", parameters="")
NEW_SERVER = Target("tensorflow:distribute.Server.__init__", parameters="self")
TAPE_GRADIENT = Target("tensorflow:GradientTape.gradient", parameters="self target sources")
V1_APPLY_GRADIENTS = Target("tensorflow:compat.v1.train.Optimizer.apply_gradients", parameters="self")
DATASET_SEED = Target("tensorflow.python.data.util.random_seed:get_seed", parameters="seed")
SHUFFLE_STAGE = Target("tensorflow:data.Dataset.shuffle", parameters="self buffer_size")
CACHE_STAGE = Target("tensorflow:data.Dataset.cache", parameters="self filename")
SHUFFLE = Target("tensorflow:random.shuffle", parameters="value")
KERNELS_OF = Target("tensorflow.python.framework.kernels:get_registered_kernels_for_op", parameters="name")
EAGER_CONSTANT = "_EagerConst"
PROFILE_FORMAT = Target(
    *(f"tensorflow.{part}.profiler.protobuf.xplane_pb2:XSpace" for part in ("tsl", "core")),
)

_DISTRIBUTE = "tensorflow.python.distribute.distribute_lib"
_COLLECTIVE = "tensorflow.python.distribute.collective_all_reduce_strategy:CollectiveAllReduceExtended"
NEW_STRATEGY = Target(f"{_DISTRIBUTE}:StrategyBase.__init__", parameters="self")
DEFAULT_STRATEGY = Target(f"{_DISTRIBUTE}:_DefaultDistributionStrategy")
JOIN_CLUSTER = Target(f"{_COLLECTIVE}._initialize_multi_worker", parameters="self cluster_resolver")
WORKER_DEVICES = Target(f"{_COLLECTIVE}._initialize_local_devices", parameters="self cluster_resolver worker_device")
FOR_RANDOM_STATE = (CURRENT_CONTEXT, GLOBAL_SEED, OPERATION_SEEDS)

# In earlier releases, XLA fails or crashes as it stores a function for the CPU.
FIRST_WITH_XLA_CACHE = (2, 17)


def current_context() -> Context:
    context: Context = CURRENT_CONTEXT.get()()
    return context


def has_looked_for_devices() -> bool:
    """Whether CUDA has read CUDA_VISIBLE_DEVICES. If that cannot be told, it may have."""
    if "tensorflow" not in sys.modules:
        return False
    if CURRENT_CONTEXT.probe(called=True) or PHYSICAL_DEVICES.probe(called=False):
        return True
    return vars(current_context())["_physical_devices"] is not None


def physical_gpus(context: Context) -> list[Device]:
    """Those that TensorFlow has found, without asking it to look."""
    return [device for device in vars(context)["_physical_devices"] if device.device_type == "GPU"]


def has_started(context: Context) -> bool:
    return vars(context)["_context_handle"] is not None


def show_growth(context: Context, gpus: Sequence[Device], enabled: bool | None) -> None:
    """Set what `get_memory_growth` answers, without the checks of `set_memory_growth`."""
    vars(context)["_memory_growth_map"].update(dict.fromkeys(gpus, enabled))


def global_seed() -> int | None:
    seed: int | None = vars(current_context())["_seed"]
    return seed


def operation_seeds() -> random.Random | None:
    """The generator that seeds eager operations, or None if there is no global seed."""
    return vars(current_context())["_rng"] if global_seed() is not None else None


def has_gpu_kernel(operation: str, dtype: str) -> bool:
    number = sys.modules["tensorflow"].as_dtype(dtype).as_datatype_enum
    kernels = (kernel for kernel in KERNELS_OF.get()(operation).kernel if kernel.device_type == "GPU")
    return any(number in each.allowed_values.list.type for kernel in kernels for each in kernel.constraint)


def is_default(strategy: Strategy) -> bool:
    # After disable_v2_behavior() it is of another class, with V1 added to the name.
    return type(strategy).__name__.startswith(DEFAULT_STRATEGY.get().__name__)


def is_multi_worker(strategy: Strategy) -> bool:
    distribute = sys.modules["tensorflow"].distribute
    kinds = (distribute.MultiWorkerMirroredStrategy, distribute.experimental.MultiWorkerMirroredStrategy)
    return isinstance(strategy, kinds)
