/* libnvidia-ml.so.1. Like the real one, it lists in PCI order and ignores CUDA_VISIBLE_DEVICES. */
#include "host.h"

#include "faults.h"
#include "ledger.h"

enum { OK = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6,
       INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, FUNCTION_NOT_FOUND = 13, ARGUMENT_VERSION_MISMATCH = 25 };
enum { SAME_BOARD = 0, ONE_SWITCH = 10, NUMA_NODE = 40, SYSTEM = 50 };
enum { P2P_OK = 0, P2P_NOT_SUPPORTED = 5, P2P_OVER_NVLINK = 2 };

#define NVLINKS 12
#define WORKING_PERCENT 75
#define FIRST_DRIVER_WITH_MEMORY_V2 510
#define MEMORY_V2 (2 << 24 | 40)
#define VGPU 2

static Gpu gpus[MAX_DEVICES];
static int count, sessions;

#undef MAY_FAIL
#define MAY_FAIL(g)                                           \
  do {                                                        \
    int code = sessions ? fault(__func__, g) : UNINITIALIZED; \
    if (code) return code;                                    \
  } while (0)

#define EACH_CARD(g) for (Gpu *g = gpus; g < gpus + count; g++) if (!g->is_slice)
#define REFUSED_IF(condition, code) if (condition) return code
#define ANSWERS(name, type, value) int name(Gpu *g, type *out) { MAY_FAIL(g); *out = (value); return OK; }
#define UNSUPPORTED(name) int name(Gpu *g) { MAY_FAIL(as_handle(g)); return NOT_SUPPORTED; }
#define MIG_IS_ON(g) ((g)->mig == 1)

static Gpu *as_handle(Gpu *g) { return gpus <= g && g < gpus + count ? g : NULL; }
static Gpu *card_of(Gpu *g) { return g->is_slice ? card_of(g - 1) : g; }

static int hand_out(const char *function, Gpu *g, Gpu **out) {
  *out = g;
  return sessions ? fault(function, g) : UNINITIALIZED;
}

int nvmlInit_v2() {
  int status = fault(__func__, NULL) ?: (count = read_host(gpus)) < 0 ? DRIVER_NOT_LOADED : OK;
  sessions += !status;
  return status;
}
int nvmlInitWithFlags() { return fault(__func__, NULL) ?: nvmlInit_v2(); }
int nvmlShutdown() { MAY_FAIL(NULL); sessions--; return OK; }
const char *nvmlErrorString(int code) { return "simulated NVML error"; }
int nvmlSystemGetDriverVersion(char *s, unsigned n) { MAY_FAIL(NULL); snprintf(s, n, "%s", driver_version()); return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *v) { MAY_FAIL(NULL); *v = library_cuda_version(); return OK; }
int nvmlSystemGetCudaDriverVersion(int *v) { MAY_FAIL(NULL); *v = driver_cuda_version(); return OK; }

int nvmlDeviceGetCount_v2(unsigned *n) {
  MAY_FAIL(NULL);
  *n = count > 0 ? gpus[count - 1].index + 1 : 0;
  return OK;
}
int nvmlDeviceGetHandleByIndex_v2(int index, Gpu **out) {
  EACH_CARD(g) if (g->index == index) return hand_out(__func__, g, out);
  return INVALID_ARGUMENT;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu **out) {
  for (Gpu *g = gpus; g < gpus + count; g++)
    if (!strcmp(g->uuid, uuid)) return hand_out(__func__, g, out);
  return NOT_FOUND;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Gpu **out) {
  unsigned bus = ~0u;
  sscanf(id, "%*x:%x", &bus);
  EACH_CARD(g) if (g->bus == bus) return hand_out(__func__, g, out);
  return NOT_FOUND;
}

ANSWERS(nvmlDeviceGetIndex, unsigned, g->is_slice ? g->slot : g->index)
ANSWERS(nvmlDeviceGetMinorNumber, unsigned, g->minor_number)
ANSWERS(nvmlDeviceGetVirtualizationMode, unsigned, g->vgpu ? VGPU : 0)
ANSWERS(nvmlDeviceGetNumGpuCores, unsigned, g->sms * 128)
ANSWERS(nvmlDeviceGetCurrPcieLinkGeneration, unsigned, 4)
ANSWERS(nvmlDeviceGetCurrPcieLinkWidth, unsigned, 16)
static int copy_text(char *s, unsigned n, const char *text) { return snprintf(s, n, "%s", text) < n ? OK : INSUFFICIENT_SIZE; }
int nvmlDeviceGetName(Gpu *g, char *s, unsigned n) { MAY_FAIL(g); return copy_text(s, n, g->name); }
int nvmlDeviceGetUUID(Gpu *g, char *s, unsigned n) { MAY_FAIL(g); return copy_text(s, n, g->uuid); }
int nvmlDeviceGetCudaComputeCapability(Gpu *g, int *major, int *minor) {
  MAY_FAIL(g);
  REFUSED_IF(g->is_slice, INVALID_ARGUMENT);
  *major = g->major, *minor = g->minor;
  return OK;
}
int nvmlDeviceGetComputeMode(Gpu *g, int *mode) {
  MAY_FAIL(g);
  REFUSED_IF(MIG_IS_ON(g), NOT_SUPPORTED);
  *mode = g->mode;
  return OK;
}
int nvmlDeviceGetPciInfo_v3(Gpu *g, char *info) { /* offsets in nvmlPciInfo_t */
  MAY_FAIL(g);
  memset(info, 0, 68);
  sprintf(info, "0000:%02X:00.0", g->bus & 255);
  *(unsigned *)(info + 20) = g->bus;
  sprintf(info + 36, "00000000:%02X:00.0", g->bus & 255);
  return OK;
}
int nvmlDeviceGetFieldValues(Gpu *g, int n, char *fields) { /* every field reads as unsigned 0 */
  MAY_FAIL(g);
  for (; n--; fields += 40) memset(fields + 24, 0, 16), fields[24] = 1;
  return OK;
}

/* Memory and use */

int nvmlDeviceGetMemoryInfo(Gpu *g, unsigned long long *m) { /* total, free, used */
  MAY_FAIL(g);
  REFUSED_IF(MIG_IS_ON(g), NO_PERMISSION);
  m[0] = g->total_mib * MIB, m[2] = unavailable(g) + held_on(g, 0), m[1] = m[0] - m[2];
  return OK;
}
int nvmlDeviceGetMemoryInfo_v2(Gpu *g, unsigned long long *m) { /* version, total, reserved, free, used */
  REFUSED_IF(atoi(driver_version()) < FIRST_DRIVER_WITH_MEMORY_V2, FUNCTION_NOT_FOUND);
  REFUSED_IF(!strcmp(driver_version(), "516.59"), 999); /* as reported of this driver under WSL2 */
  REFUSED_IF((unsigned)m[0] != MEMORY_V2, ARGUMENT_VERSION_MISMATCH);
  int status = nvmlDeviceGetMemoryInfo(g, m + 2);
  m[1] = m[2], m[2] = g->reserved_mib * MIB, m[4] -= m[2];
  return status;
}
int nvmlDeviceGetUtilizationRates(Gpu *g, unsigned *percent) { /* no kernel runs, so memory stands in for work */
  MAY_FAIL(g);
  REFUSED_IF(MIG_IS_ON(g) || g->is_slice, NOT_SUPPORTED);
  percent[0] = percent[1] = held_on(g, 0) ? WORKING_PERCENT : 100 * g->used_mib / g->total_mib;
  return OK;
}
typedef struct {
  unsigned pid;
  unsigned long long bytes;
  unsigned gpu_instance, compute_instance;
} Process;
static int list_users(User *users, unsigned found, unsigned *n, Process *processes) {
  const char *told = getenv("FAKEGPU_PROCESSES") ?: "";
  unsigned room = *n;
  REFUSED_IF((*n = strcmp(told, "hidden") ? found : 0) > room, INSUFFICIENT_SIZE);
  for (unsigned i = 0; i < *n; i++)
    processes[i] = (Process){users[i].pid, strcmp(told, "unsized") ? users[i].bytes : ~0ull, ~0u, ~0u};
  return OK;
}
#define LISTS(name, found)                           \
  int name(Gpu *g, unsigned *n, Process *processes) { \
    MAY_FAIL(g);                                     \
    REFUSED_IF(MIG_IS_ON(g), NO_PERMISSION);         \
    User users[MAX_USERS] = {{g->mps ?: 1, g->display_mib * MIB}}; \
    return list_users(users, found, n, processes);   \
  }
LISTS(nvmlDeviceGetComputeRunningProcesses_v3, g->mps ? 1 : users_of(g, users))
LISTS(nvmlDeviceGetMPSComputeRunningProcesses_v3, g->mps ? users_of(g, users) : 0)
LISTS(nvmlDeviceGetGraphicsRunningProcesses_v3, g->display_mib > 0)

/* MIG */

ANSWERS(nvmlDeviceIsMigDeviceHandle, unsigned, g->is_slice)
ANSWERS(nvmlDeviceGetMaxMigDeviceCount, unsigned, g->mig < 0 ? 0 : MAX_SLICES)
#define SLICE_ANSWERS(name, type, value) \
  int name(Gpu *g, type *out) { MAY_FAIL(g); REFUSED_IF(!g->is_slice, NOT_SUPPORTED); *out = (value); return OK; }
SLICE_ANSWERS(nvmlDeviceGetDeviceHandleFromMigDeviceHandle, Gpu *, card_of(g))
SLICE_ANSWERS(nvmlDeviceGetGpuInstanceId, unsigned, g->slot + 1)
SLICE_ANSWERS(nvmlDeviceGetComputeInstanceId, unsigned, 0)
int nvmlDeviceGetMigMode(Gpu *g, unsigned *current, unsigned *pending) {
  MAY_FAIL(g);
  REFUSED_IF(g->mig < 0 || g->is_slice, NOT_SUPPORTED);
  *current = *pending = g->mig;
  return OK;
}
int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *card, int slot, Gpu **out) {
  MAY_FAIL(card);
  REFUSED_IF(!MIG_IS_ON(card), NOT_SUPPORTED);
  for (Gpu *g = card + 1; g < gpus + count && g->is_slice; g++)
    if (g->slot == slot) return hand_out(__func__, g, out);
  return NOT_FOUND;
}

/* Topology */

int nvmlDeviceGetNvLinkState(Gpu *g, unsigned link, int *on) {
  MAY_FAIL(g);
  REFUSED_IF(!g->nvlink, NOT_SUPPORTED);
  REFUSED_IF(link >= NVLINKS, INVALID_ARGUMENT);
  *on = 1;
  return OK;
}
int nvmlDeviceGetP2PStatus(Gpu *a, Gpu *b, int capability, int *status) {
  MAY_FAIL(a);
  MAY_FAIL(b);
  int linked = a->nvlink && a->nvlink == b->nvlink;
  *status = linked || (capability != P2P_OVER_NVLINK && a->numa == b->numa) ? P2P_OK : P2P_NOT_SUPPORTED;
  return OK;
}
int nvmlDeviceGetTopologyCommonAncestor(Gpu *a, Gpu *b, int *level) {
  MAY_FAIL(a);
  MAY_FAIL(b);
  *level = a == b                                               ? SAME_BOARD
           : a->pcie_switch && a->pcie_switch == b->pcie_switch ? ONE_SWITCH
           : a->numa == b->numa                                 ? NUMA_NODE
                                                                : SYSTEM;
  return OK;
}

/* Written by `build`: every other function that pynvml names. */
#include "unsupported.h"
