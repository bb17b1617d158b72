/* Stands in for libnvidia-ml.so.1. NVIDIA's header checks the signatures, and gives the structures and codes.
 *
 * Each setting is a file of numbers, $NVML_STAND_IN/OWNER.NAME, read at every call. OWNER is a GPU's index, or
 * "driver". A call whose setting is missing is not supported. OWNER.error fails every call of that owner with that
 * code, and while OWNER.blocks or OWNER.blocks-FUNCTION exists, calls do not return. With driver.one_lock, a call
 * that has blocked for a second goes on to hold up all others. */

#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MOST 64
#define DRIVER NULL
#define NAPS_A_SECOND 50

struct nvmlDevice_st {
    unsigned index;
    int is_registered;
    int xids_told;
};
struct nvmlEventSet_st {
    int unused;
};

static struct nvmlDevice_st gpus[MOST];
static struct nvmlEventSet_st events;
static _Atomic int is_initialised, is_locked;

/* Returns how many numbers there are, or -1 without the file. */
static int setting(nvmlDevice_t gpu, const char *name, unsigned long long values[MOST])
{
    char owner[16] = "driver", path[4096];
    if (gpu)
        snprintf(owner, sizeof owner, "%u", gpu->index);
    snprintf(path, sizeof path, "%s/%s.%s", getenv("NVML_STAND_IN"), owner, name);
    FILE *file = fopen(path, "r");
    if (!file)
        return -1;
    int count = 0;
    while (count < MOST && fscanf(file, "%llu", &values[count]) == 1)
        count++;
    fclose(file);
    return count;
}

static nvmlReturn_t enter(nvmlDevice_t gpu, const char *function)
{
    unsigned long long values[MOST];
    char blocks[128];
    snprintf(blocks, sizeof blocks, "blocks-%s", function);
    for (int naps = 0; is_locked || setting(gpu, "blocks", values) >= 0 || setting(gpu, blocks, values) >= 0; naps++) {
        if (naps == NAPS_A_SECOND && setting(DRIVER, "one_lock", values) >= 0)
            is_locked = 1;
        usleep(1000000 / NAPS_A_SECOND);
    }
    if (setting(gpu, "crashes", values) >= 0)
        _exit(70);
    if (setting(gpu, "error", values) > 0)
        return values[0];
    return is_initialised || !gpu ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
}

#define ENTER(gpu)                              \
    nvmlReturn_t status = enter(gpu, __func__); \
    if (status != NVML_SUCCESS)                 \
    return status

#define READ(gpu, name)                     \
    ENTER(gpu);                             \
    unsigned long long values[MOST];        \
    int count = setting(gpu, name, values); \
    if (count < 0)                          \
    return NVML_ERROR_NOT_SUPPORTED

nvmlReturn_t nvmlInitWithFlags(unsigned int flags)
{
    ENTER(DRIVER);
    for (unsigned index = 0; index < MOST; index++)
        gpus[index].index = index;
    is_initialised = 1;
    puts("a library may print");
    fflush(stdout);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned int length)
{
    snprintf(version, length, "575.57.08");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned int *gpu_count)
{
    READ(DRIVER, "count");
    *gpu_count = values[0];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *gpu)
{
    ENTER(&gpus[index]);
    *gpu = &gpus[index];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t gpu, char *uuid, unsigned int length)
{
    ENTER(gpu);
    snprintf(uuid, length, "GPU-%08x-0000-0000-0000-000000000000", gpu->index);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t gpu, char *name, unsigned int length)
{
    ENTER(gpu);
    snprintf(name, length, "Stand-in");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t gpu, nvmlPciInfo_t *pci)
{
    ENTER(gpu);
    *pci = (nvmlPciInfo_t){.bus = 0xa0 + gpu->index};
    snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, NVML_DEVICE_PCI_BUS_ID_FMT_ARGS(pci));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t gpu, unsigned int *minor)
{
    READ(gpu, "minor");
    *minor = values[0];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t gpu, nvmlUtilization_t *rates)
{
    READ(gpu, "busy");
    *rates = (nvmlUtilization_t){.gpu = values[0], .memory = values[1]};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t gpu, nvmlMemory_t *memory)
{
    READ(gpu, "memory");
    *memory = (nvmlMemory_t){.used = values[0], .total = values[1], .free = values[1] - values[0]};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t gpu, unsigned int *milliwatts)
{
    READ(gpu, "milliwatts");
    *milliwatts = values[0];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t gpu, unsigned int *milliwatts)
{
    READ(gpu, "milliwatts");
    *milliwatts = values[1];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t gpu, unsigned long long *reasons)
{
    READ(gpu, "hot_capped_braked");
    *reasons = nvmlClocksEventReasonGpuIdle | (values[0] ? nvmlClocksThrottleReasonHwThermalSlowdown : 0) |
               (values[1] ? nvmlClocksEventReasonSwPowerCap : 0) |
               (values[2] ? nvmlClocksThrottleReasonHwPowerBrakeSlowdown : 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t gpu, unsigned int *room, nvmlProcessInfo_t *infos)
{
    READ(gpu, "pids");
    int fits = (unsigned)count <= *room;
    *room = count;
    for (int at = 0; fits && at < count; at++)
        infos[at] = (nvmlProcessInfo_t){.pid = values[at]};
    return fits ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t gpu, nvmlMemoryErrorType_t kind, nvmlEccCounterType_t span,
                                         unsigned long long *errors)
{
    READ(gpu, "ecc");
    *errors = kind == NVML_MEMORY_ERROR_TYPE_UNCORRECTED && span == NVML_VOLATILE_ECC ? values[0] : 1000;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t gpu, unsigned int *corrected, unsigned int *uncorrected,
                                       unsigned int *is_pending, unsigned int *has_failed)
{
    READ(gpu, "rows");
    *corrected = values[0], *uncorrected = values[1], *is_pending = values[2], *has_failed = values[3];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t gpu, unsigned int link, nvmlEnableState_t *state)
{
    READ(gpu, "links");
    if (link >= (unsigned)count)
        return NVML_ERROR_INVALID_ARGUMENT;
    *state = values[link] ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
    return NVML_SUCCESS;
}

static const char *field_setting(unsigned int field)
{
    switch (field) {
    case NVML_FI_DEV_GET_GPU_RECOVERY_ACTION: return "reset_reboot";
    case NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL: return "crc";
    case NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL: return "replays";
    case NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL: return "recoveries";
    case NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS: return "receive_errors_by_link";
    case NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS: return "recoveries_by_link";
    default: return "unknown";
    }
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t gpu, int count, nvmlFieldValue_t *fields)
{
    ENTER(gpu);
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        unsigned long long values[MOST];
        field->nvmlReturn = NVML_SUCCESS;
        if (setting(gpu, field_setting(field->fieldId), values) <= (int)field->scopeId) {
            field->nvmlReturn = NVML_ERROR_NOT_SUPPORTED;
        } else if (field->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION) {
            field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
            field->value.uiVal = values[0]   ? NVML_GPU_RECOVERY_ACTION_GPU_RESET
                                 : values[1] ? NVML_GPU_RECOVERY_ACTION_NODE_REBOOT
                                             : NVML_GPU_RECOVERY_ACTION_NONE;
        } else {
            field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
            field->value.ullVal = values[field->scopeId];
        }
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set)
{
    *set = &events;
    return NVML_SUCCESS;
}

/* As with the driver, what happened before this call is never told. It leaves OWNER.registered for tests to wait on. */
nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t gpu, unsigned long long kinds, nvmlEventSet_t set)
{
    READ(gpu, "xids");
    if (set != &events)
        return NVML_ERROR_INVALID_ARGUMENT;
    gpu->xids_told = count;
    gpu->is_registered = (kinds & nvmlEventTypeXidCriticalError) != 0;
    char path[4096];
    snprintf(path, sizeof path, "%s/%u.registered", getenv("NVML_STAND_IN"), gpu->index);
    fclose(fopen(path, "w"));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned int timeout_ms)
{
    for (unsigned waited_ms = 0; waited_ms < timeout_ms; waited_ms += 20, usleep(20000)) {
        for (nvmlDevice_t gpu = gpus; gpu < gpus + MOST; gpu++) {
            unsigned long long codes[MOST];
            if (gpu->is_registered && setting(gpu, "xids", codes) > gpu->xids_told) {
                *event = (nvmlEventData_t){gpu, nvmlEventTypeXidCriticalError, codes[gpu->xids_told++], ~0u, ~0u};
                return NVML_SUCCESS;
            }
        }
    }
    return NVML_ERROR_TIMEOUT;
}
