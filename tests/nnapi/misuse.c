/* Makes invalid calls, and valid ones from many threads. It is C and C++ at once.
 * It prints each call that gives another code than NNAPI's. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <android/NeuralNetworks.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define NN(name) ANeuralNetworks##name
#define CHECK(holds) ((holds) ? (void)0 : (void)(failures++, printf("%d: %s\n", __LINE__, #holds)))
#define GIVES(code, call) CHECK(ANeuralNetworks##call == ANEURALNETWORKS_##code)
#define OK(call) CHECK(ANeuralNetworks##call == ANEURALNETWORKS_NO_ERROR)
enum { N = 64, BYTES = 4 * N, BOTH = PROT_READ | PROT_WRITE };

static int failures;
static const uint32_t full[] = {N}, unknown[] = {0}, half[] = {N / 2};
static const uint32_t operands[] = {0, 1, 2}, result = 3;
static const NN(OperandType) floats = {ANEURALNETWORKS_TENSOR_FLOAT32, 1, full, 0, 0};
static const NN(OperandType) open_floats = {ANEURALNETWORKS_TENSOR_FLOAT32, 1, unknown, 0, 0};
static const NN(OperandType) fewer = {ANEURALNETWORKS_TENSOR_FLOAT32, 1, half, 0, 0};
static const NN(OperandType) integer = {ANEURALNETWORKS_INT32, 0, NULL, 0, 0};
static float bias[N], x[2 * N], y[2 * N];
static const NN(Device) *cpu;

/* Adds 0, 1, 2 and so on to its input. */
static NN(Model) *adder(const NN(OperandType) *edge, bool finished) {
  NN(Model) *m;
  int32_t none = ANEURALNETWORKS_FUSED_NONE;
  OK(Model_create(&m));
  OK(Model_addOperand(m, edge));
  OK(Model_addOperand(m, &floats));
  OK(Model_addOperand(m, &integer));
  OK(Model_addOperand(m, edge));
  memset(bias, 0, BYTES);
  OK(Model_setOperandValue(m, 1, bias, BYTES));
  OK(Model_setOperandValue(m, 2, &none, 4));
  /* A short value is copied at once, and a long one is read later. */
  none = 99;
  for (int i = 0; i < N; i++) bias[i] = (float)i;
  OK(Model_addOperation(m, ANEURALNETWORKS_ADD, 3, operands, 1, &result));
  OK(Model_identifyInputsAndOutputs(m, 1, operands, 1, &result));
  if (finished) OK(Model_finish(m));
  return m;
}

static NN(Compilation) *compiled(const NN(OperandType) *edge, bool on_one_device) {
  NN(Compilation) *c;
  if (on_one_device) OK(Compilation_createForDevices(adder(edge, true), &cpu, 1, &c));
  else OK(Compilation_create(adder(edge, true), &c));
  OK(Compilation_finish(c));
  return c;
}

static NN(Execution) *fresh(NN(Compilation) *c) {
  NN(Execution) *e;
  OK(Execution_create(c, &e));
  return e;
}

static NN(Execution) *bound(NN(Compilation) *c, const float *from, float *to) {
  NN(Execution) *e = fresh(c);
  OK(Execution_setInput(e, 0, &floats, from, BYTES));
  OK(Execution_setOutput(e, 0, NULL, to, BYTES));
  return e;
}

static void devices(void) {
  uint32_t count = 0;
  int64_t level;
  const char *name;
  bool is_supported = true;
  NN(Device) *last;
  GIVES(UNEXPECTED_NULL, _getDeviceCount(NULL));
  OK(_getDeviceCount(&count));
  GIVES(BAD_DATA, _getDevice(count, &last));
  OK(_getDevice(0, &last));
  cpu = last;
  OK(_getDevice(count - 1, &last));
  OK(Device_getName(last, &name));
  CHECK(!strcmp(name, "nnapi-reference"));
  OK(Device_getFeatureLevel(cpu, &level));
  CHECK(level == 31 && NN(_getRuntimeFeatureLevel)() == ANEURALNETWORKS_FEATURE_LEVEL_5);
  OK(Device_getExtensionSupport(cpu, "com.example", &is_supported));
  CHECK(!is_supported);
  OK(Device_wait(cpu));
  CHECK(NN(_getDefaultLoopTimeout)() == 2000000000 && NN(_getMaximumLoopTimeout)() == 15000000000);
}

static void models(void) {
  NN(Model) *m = adder(&floats, false), *empty;
  NN(Compilation) *c;
  const NN(OperandType) oem = {10000, 0, NULL, 0, 0}, shaped = {ANEURALNETWORKS_INT32, 1, full, 0, 0};
  const NN(OperandType) unscaled = {ANEURALNETWORKS_TENSOR_QUANT8_ASYMM, 1, full, 0, 0};
  const NN(OperandType) deep = {ANEURALNETWORKS_TENSOR_FLOAT32, 0xffffffff, full, 0, 0};
  bool supported[1] = {false};
  int32_t code;
  GIVES(BAD_DATA, Model_addOperand(m, &oem));
  GIVES(BAD_DATA, Model_addOperand(m, &shaped));
  GIVES(BAD_DATA, Model_addOperand(m, &unscaled));
  GIVES(BAD_DATA, Model_addOperand(m, &deep));
  GIVES(UNEXPECTED_NULL, Model_setOperandValue(m, 1, NULL, BYTES));
  GIVES(BAD_DATA, Model_setOperandValue(m, 1, bias, BYTES - 1));
  GIVES(BAD_DATA, Model_setOperandValue(m, 1, bias, SIZE_MAX));
  GIVES(BAD_DATA, Model_setOperandValue(m, -1, bias, BYTES));
  GIVES(BAD_DATA, Model_addOperation(m, 102, 3, operands, 1, &result));
  GIVES(BAD_DATA, Model_addOperation(m, ANEURALNETWORKS_ADD, 2, operands, 1, &result));
  GIVES(BAD_DATA, Model_addOperation(m, ANEURALNETWORKS_ADD, 0xffffffff, operands, 1, &result));
  GIVES(BAD_DATA, Model_identifyInputsAndOutputs(m, 1, &result, 1, &result));
  OK(Model_getExtensionOperationType(m, "com.example", 7, &code));
  CHECK(code >> 16 && (code & 0xffff) == 7);
  GIVES(BAD_DATA, Model_addOperation(m, code, 3, operands, 1, &result));
  GIVES(BAD_DATA, Model_setOperandExtensionData(m, 0, NULL, 0));
  GIVES(BAD_STATE, Compilation_create(m, &c));
  CHECK(!c);
  GIVES(BAD_STATE, Model_getSupportedOperationsForDevices(m, &cpu, 1, supported));
  OK(Model_finish(m));
  OK(Model_getSupportedOperationsForDevices(m, &cpu, 1, supported));
  CHECK(supported[0]);
  GIVES(BAD_DATA, Model_getSupportedOperationsForDevices(m, &cpu, 0, supported));
  GIVES(BAD_STATE, Model_finish(m));
  GIVES(BAD_STATE, Model_addOperand(m, &floats));
  GIVES(BAD_STATE, Model_relaxComputationFloat32toFloat16(m, true));
  OK(Model_create(&empty));
  GIVES(BAD_DATA, Model_finish(empty));
  GIVES(BAD_STATE, Model_finish(empty));
  GIVES(BAD_STATE, Compilation_create(empty, &c));
  NN(Model_free)(empty);
  NN(Model_free)(empty);
  GIVES(BAD_DATA, Model_finish(empty));
  GIVES(BAD_DATA, Compilation_finish((NN(Compilation) *)m));
}

static void compilations(void) {
  NN(Model) *m = adder(&floats, true);
  const NN(Device) *twice[] = {cpu, cpu}, *none[] = {NULL};
  NN(Compilation) *c;
  NN(Execution) *e;
  NN(Burst) *b;
  uint32_t bytes;
  GIVES(BAD_DATA, Compilation_createForDevices(m, twice, 2, &c));
  GIVES(BAD_DATA, Compilation_createForDevices(m, twice, 0, &c));
  GIVES(UNEXPECTED_NULL, Compilation_createForDevices(m, none, 1, &c));
  OK(Compilation_create(m, &c));
  GIVES(BAD_DATA, Compilation_setPreference(c, 3));
  GIVES(BAD_DATA, Compilation_setPriority(c, 0));
  GIVES(BAD_DATA, Compilation_setTimeout(c, 1));
  GIVES(BAD_STATE, Execution_create(c, &e));
  GIVES(BAD_STATE, Burst_create(c, &b));
  GIVES(BAD_STATE, Compilation_getPreferredMemoryPaddingForInput(c, 0, &bytes));
  OK(Compilation_setPriority(c, ANEURALNETWORKS_PRIORITY_DEFAULT));
  OK(Compilation_finish(c));
  GIVES(BAD_STATE, Compilation_finish(c));
  GIVES(BAD_STATE, Compilation_setPreference(c, ANEURALNETWORKS_PREFER_LOW_POWER));
  GIVES(BAD_DATA, Compilation_getPreferredMemoryAlignmentForOutput(c, 1, &bytes));
  for (uint64_t timeout = 0; timeout < 2; timeout++) {
    OK(Compilation_createForDevices(m, &cpu, 1, &c));
    OK(Compilation_setTimeout(c, timeout));
    CHECK(NN(Compilation_finish)(c) == (timeout ? ANEURALNETWORKS_MISSED_DEADLINE_TRANSIENT : 0));
    GIVES(BAD_STATE, Compilation_finish(c));
  }
  GIVES(BAD_STATE, Execution_create(c, &e));
}

static void executions(NN(Compilation) *c, NN(Compilation) *named) {
  NN(Execution) *e = fresh(c);
  NN(Burst) *b;
  uint32_t rank;
  uint64_t time = 0;
  GIVES(BAD_DATA, Execution_setInput(e, 1, NULL, x, BYTES));
  GIVES(BAD_DATA, Execution_setInput(e, -1, NULL, x, BYTES));
  GIVES(BAD_DATA, Execution_setInput(e, 0, NULL, x, BYTES + 4));
  GIVES(BAD_DATA, Execution_setInput(e, 0, &fewer, x, BYTES / 2));
  GIVES(BAD_DATA, Execution_setInput(e, 0, &integer, x, 4));
  GIVES(UNEXPECTED_NULL, Execution_setInput(e, 0, NULL, NULL, BYTES));
  GIVES(BAD_DATA, Execution_setOutput(e, 0, NULL, y, BYTES - 1));
  GIVES(BAD_DATA, Execution_setTimeout(e, 1));
  GIVES(BAD_DATA, Execution_setMeasureTiming(e, true));
  OK(Execution_setInput(e, 0, NULL, x, BYTES));
  GIVES(BAD_STATE, Execution_setInput(e, 0, NULL, x, BYTES));
  GIVES(BAD_STATE, Execution_enableInputAndOutputPadding(e, true));
  GIVES(BAD_STATE, Execution_getOutputOperandRank(e, 0, &rank));
  GIVES(BAD_DATA, Execution_compute(e));
  GIVES(BAD_STATE, Execution_setOutput(e, 0, NULL, y, BYTES));
  GIVES(BAD_STATE, Execution_compute(e));

  e = fresh(c);
  OK(Execution_enableInputAndOutputPadding(e, true));
  OK(Execution_setReusable(e, true));
  GIVES(BAD_DATA, Execution_setInput(e, 0, NULL, x, BYTES - 1));
  OK(Execution_setInput(e, 0, NULL, x, 2 * BYTES));
  OK(Execution_setOutput(e, 0, NULL, y, 2 * BYTES));
  for (int i = 0; i < 2; i++) {
    x[5] = (float)i;
    OK(Execution_compute(e));
    CHECK(y[5] == 5 + i);
  }
  GIVES(BAD_STATE, Execution_setReusable(e, false));
  GIVES(BAD_DATA, Execution_getOutputOperandRank(e, 1, &rank));
  GIVES(BAD_STATE, Execution_getDuration(e, ANEURALNETWORKS_DURATION_IN_DRIVER, &time));
  CHECK(time == UINT64_MAX);
  OK(Burst_create(named, &b));
  GIVES(BAD_DATA, Execution_burstCompute(e, b));

  e = bound(named, x, y);
  OK(Execution_setTimeout(e, 0));
  OK(Execution_setMeasureTiming(e, true));
  OK(Execution_burstCompute(e, b));
  OK(Execution_getDuration(e, ANEURALNETWORKS_FENCED_DURATION_IN_DRIVER, &time));
  CHECK(time > 0 && time < UINT64_MAX);
  GIVES(BAD_DATA, Execution_getDuration(e, 4, &time));
}

static void open_shapes(NN(Compilation) *c) {
  NN(Execution) *e = fresh(c);
  uint32_t extent = 0;
  GIVES(BAD_DATA, Execution_setInput(e, 0, NULL, x, BYTES));
  GIVES(BAD_DATA, Execution_setInput(e, 0, &open_floats, x, BYTES));
  OK(Execution_setInput(e, 0, &floats, x, BYTES));
  OK(Execution_setOutput(e, 0, NULL, y, 4));
  GIVES(OUTPUT_INSUFFICIENT_SIZE, Execution_compute(e));
  GIVES(OUTPUT_INSUFFICIENT_SIZE, Execution_getOutputOperandDimensions(e, 0, &extent));
  CHECK(extent == N);

  e = fresh(c);
  OK(Execution_setInput(e, 0, &floats, x, BYTES));
  OK(Execution_setOutput(e, 0, &fewer, y, BYTES / 2));
  GIVES(OP_FAILED, Execution_compute(e));
  GIVES(BAD_STATE, Execution_getOutputOperandDimensions(e, 0, &extent));
}

static void memories(NN(Compilation) *c, NN(Compilation) *open) {
  int fd = memfd_create("pool", 0), ends[2];
  NN(Memory) *pool, *fixed, *tensor;
  NN(MemoryDesc) *d;
  NN(Execution) *e = fresh(c);
  float last = 0;
  CHECK(!ftruncate(fd, 2 * BYTES + 4) && !pipe(ends));
  GIVES(BAD_DATA, Memory_createFromFd(0, BOTH, fd, 0, &pool));
  GIVES(BAD_DATA, Memory_createFromFd(BYTES, PROT_EXEC, fd, 0, &pool));
  GIVES(BAD_DATA, Memory_createFromFd(BYTES, BOTH, -1, 0, &pool));
  GIVES(UNMAPPABLE, Memory_createFromFd(BYTES, PROT_READ, ends[0], 0, &pool));
  GIVES(UNMAPPABLE, Memory_createFromFd(SIZE_MAX, BOTH, fd, 0, &pool));
  GIVES(UNMAPPABLE, Memory_createFromAHardwareBuffer((AHardwareBuffer *)x, &pool));
  OK(Memory_createFromFd(2 * BYTES, BOTH, fd, 4, &pool));
  OK(Memory_createFromFd(BYTES, PROT_READ, fd, 4 + BYTES, &fixed));
  GIVES(BAD_DATA, Execution_setInputFromMemory(e, 0, NULL, pool, BYTES + 1, BYTES));
  GIVES(BAD_DATA, Execution_setInputFromMemory(e, 0, NULL, pool, SIZE_MAX, BYTES));
  GIVES(BAD_DATA, Execution_setInputFromMemory(e, 0, NULL, pool, 0, 0));
  GIVES(BAD_DATA, Execution_setOutputFromMemory(e, 0, NULL, fixed, 0, BYTES));
  OK(Execution_setInputFromMemory(e, 0, NULL, pool, 0, BYTES));
  OK(Execution_setOutputFromMemory(e, 0, NULL, pool, BYTES, BYTES));
  OK(Execution_compute(e));
  CHECK(pread(fd, &last, 4, 2 * BYTES) == 4 && last == N - 1);

  OK(MemoryDesc_create(&d));
  GIVES(BAD_DATA, MemoryDesc_finish(d));
  GIVES(BAD_DATA, MemoryDesc_addInputRole(d, c, 1, 1));
  GIVES(BAD_DATA, MemoryDesc_addInputRole(d, c, 0, 0));
  OK(MemoryDesc_addInputRole(d, c, 0, 1));
  GIVES(BAD_DATA, MemoryDesc_addInputRole(d, c, 0, 1));
  GIVES(BAD_DATA, MemoryDesc_setDimensions(d, 1, half));
  GIVES(BAD_STATE, Memory_createFromDesc(d, &tensor));
  OK(MemoryDesc_finish(d));
  GIVES(BAD_STATE, MemoryDesc_addOutputRole(d, c, 0, 1));
  OK(Memory_createFromDesc(d, &tensor));
  GIVES(BAD_DATA, Model_setOperandValueFromMemory(adder(&floats, false), 1, tensor, 0, BYTES));
  GIVES(BAD_DATA, Memory_copy(tensor, pool));
  GIVES(BAD_DATA, Memory_copy(pool, tensor));
  e = fresh(c);
  GIVES(BAD_DATA, Execution_setOutputFromMemory(e, 0, NULL, tensor, 0, 0));
  GIVES(BAD_DATA, Execution_setInputFromMemory(e, 0, NULL, tensor, 0, BYTES));
  OK(Execution_setReusable(e, true));
  OK(Execution_setInputFromMemory(e, 0, NULL, tensor, 0, 0));
  OK(Execution_setOutput(e, 0, NULL, y, BYTES));
  GIVES(OP_FAILED, Execution_compute(e));
  OK(Memory_copy(fixed, tensor));
  OK(Execution_compute(e));
  CHECK(y[7] == 14);

  OK(MemoryDesc_create(&d));
  OK(MemoryDesc_addOutputRole(d, open, 0, 1));
  OK(MemoryDesc_finish(d));
  GIVES(OP_FAILED, Memory_createFromDesc(d, &tensor));
}

static void events(NN(Compilation) *c) {
  NN(Execution) *e = bound(c, x, y);
  NN(Event) *fence, *done, *other;
  const NN(Event) *const *after = (const NN(Event) *const *)&fence;
  int ends[2], fd = 0;
  uint32_t rank;
  GIVES(BAD_DATA, Event_createFromSyncFenceFd(0, &fence));
  CHECK(!pipe(ends));
  OK(Event_createFromSyncFenceFd(ends[0], &fence));
  GIVES(BAD_DATA, Execution_startComputeWithDependencies(e, after, 1, 5, &done));
  GIVES(UNEXPECTED_NULL, Execution_startComputeWithDependencies(e, NULL, 1, 0, &done));
  OK(Execution_startComputeWithDependencies(e, after, 1, 0, &done));
  GIVES(BAD_STATE, Execution_startCompute(e, &other));
  GIVES(BAD_STATE, Execution_getOutputOperandRank(e, 0, &rank));
  NN(Execution_free)(e);
  x[0] = 42;
  CHECK(write(ends[1], "", 1) == 1);
  OK(Event_wait(done));
  OK(Event_wait(done));
  OK(Execution_getOutputOperandRank(e, 0, &rank));
  CHECK(y[0] == 42);

  CHECK(!pipe(ends));
  OK(Event_createFromSyncFenceFd(ends[0], &fence));
  OK(Execution_startComputeWithDependencies(bound(c, x, y), after, 1, 0, &done));
  close(ends[1]);
  GIVES(OP_FAILED, Event_wait(done));

  OK(Execution_startCompute(bound(c, x, y), &done));
  GIVES(BAD_DATA, Event_getSyncFenceFd(done, &fd));
  CHECK(fd == -1);
  NN(Event_free)(done);
}

static void *compute_often(void *c) {
  float from[N] = {0}, to[N];
  for (int i = 0; i < 50; i++) {
    from[3] = (float)rand();
    NN(Execution) *e = bound((NN(Compilation) *)c, from, to);
    OK(Execution_compute(e));
    CHECK(to[3] == from[3] + 3);
    NN(Execution_free)(e);
  }
  return NULL;
}

static void *count_devices(void *unused) {
  uint32_t count;
  OK(_getDeviceCount(&count));
  return unused;
}

static void in_threads(void *(*work)(void *), void *argument) {
  pthread_t threads[8];
  for (int i = 0; i < 8; i++) pthread_create(&threads[i], NULL, work, argument);
  for (int i = 0; i < 8; i++) pthread_join(threads[i], NULL);
}

int main(void) {
  /* Python starts on a thread that then ends, while others race it. */
  signal(SIGINT, SIG_DFL);
  in_threads(count_devices, NULL);
  devices();
  models();
  compilations();
  NN(Compilation) *c = compiled(&floats, false), *open = compiled(&open_floats, false);
  executions(c, compiled(&floats, true));
  open_shapes(open);
  memories(c, open);
  events(c);
  in_threads(compute_often, c);
  CHECK(signal(SIGINT, SIG_DFL) == SIG_DFL);
  printf("%d failures\n", failures);
  return failures > 0;
}
