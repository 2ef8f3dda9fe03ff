// The parts of a device that torch accepts only from C++: its guard, its hooks and its allocators.
// Streams and events are passed on to streams.py.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>
#include <map>
#include <mutex>

using namespace c10;

namespace {

constexpr auto TYPE = DeviceType::PrivateUse1;
constexpr int DEVICES = 8;
enum Request { RECORD, BLOCK, QUERY, AWAIT, AWAIT_DEVICE, EMPTY_CACHE };

int64_t (*python)(int, int64_t, int64_t);
std::atomic<int> contexts, last_stream;
thread_local DeviceIndex current;
thread_local StreamId current_streams[DEVICES];

int64_t ask(Request request, int64_t first, int64_t second = 0) {
  int64_t answer = python(request, first, second);
  TORCH_CHECK(answer >= 0, "pretend error: device-side assert triggered");
  return answer;
}

DeviceIndex index_of(Device device) { return device.has_index() ? device.index() : current; }
int64_t number_of(const Stream& stream) { return stream.id() * DEVICES + stream.device_index(); }

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return TYPE; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {TYPE, current}; }
  // As with CUDA 12, choosing a device makes a context on it, and a guard's way back does not.
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < DEVICES, "pretend error: invalid device ordinal");
    contexts |= 1 << (current = index_of(device));
  }
  void uncheckedSetDevice(Device device) const noexcept override { current = index_of(device); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  static Stream stream(Device device, StreamId id) {
    return Stream(Stream::UNSAFE, {TYPE, index_of(device)}, id);
  }
  Stream getStream(Device device) const override {
    return stream(device, current_streams[index_of(device)]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream(device, ++last_stream); }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream next) const override {
    Stream before = getStream(next.device());
    current_streams[next.device_index()] = next.id();
    return before;
  }

  // An event is only a number, for a place in a stream.
  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    *event = (void*)ask(RECORD, number_of(stream));
  }
  void block(void* event, const Stream& stream) const override {
    if (event) ask(BLOCK, (int64_t)event, number_of(stream));
  }
  bool queryEvent(void* event) const override { return !event || ask(QUERY, (int64_t)event); }
  void synchronizeEvent(void* event) const override {
    if (event) ask(AWAIT, (int64_t)event);
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }  // it has no clock
  bool queryStream(const Stream& stream) const override {
    return ask(QUERY, ask(RECORD, number_of(stream)));
  }
  void synchronizeStream(const Stream& stream) const override {
    ask(AWAIT, ask(RECORD, number_of(stream)));
  }
  void synchronizeDevice(DeviceIndex index) const override { ask(AWAIT_DEVICE, index); }
};

// Each block is owned by a CPU storage, which queued work keeps alive. It starts as NaN.
DataPtr allocate_on(DeviceIndex index, size_t nbytes) {
  auto* host = new Storage(Storage::use_byte_size_t(), nbytes, GetCPUAllocator());
  if (nbytes) std::memset(host->mutable_data(), 0xFF, nbytes);
  contexts |= 1 << index;
  return {host->mutable_data(), host, [](void* own) { delete (Storage*)own; }, {TYPE, index}};
}

struct DeviceMemory : DeviceAllocator {
  DataPtr allocate(size_t nbytes) override { return allocate_on(current, nbytes); }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
  bool initialized() override { return true; }
  void emptyCache(MempoolId_t) override { ask(EMPTY_CACHE, 0); }
  void recordStream(const DataPtr&, Stream) override {}
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override { return {}; }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override {}
} device_memory;

std::mutex pinning;
auto& pinned = *new std::map<const char*, size_t>;

}  // namespace

extern "C" void pin(void* start, size_t nbytes) {
  std::lock_guard<std::mutex> lock(pinning);
  pinned[(char*)start] = nbytes;
}

extern "C" void unpin(void* start) {
  std::lock_guard<std::mutex> lock(pinning);
  pinned.erase((char*)start);
}

namespace {

// It rounds up to a power of two, as torch's allocator for CUDA does.
struct PinnedMemory : DeviceMemory {
  DataPtr allocate(size_t nbytes) override {
    size_t rounded = 64;
    while (rounded < nbytes) rounded *= 2;
    void* start = std::memset(std::aligned_alloc(64, rounded), 0xFF, nbytes);
    pin(start, rounded);
    return {start, start, [](void* own) { unpin(own), std::free(own); }, DeviceType::CPU};
  }
} pinned_memory;

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return contexts >> index & 1; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard<std::mutex> lock(pinning);
    auto block = pinned.upper_bound((const char*)data);
    return block != pinned.begin() && (--block, data < block->first + block->second);
  }
  // It keeps no bytes. FSDP2, which frees and refills whole parameters this way, needs none.
  void resizePrivateUse1Bytes(const Storage& storage, size_t nbytes) const override {
    storage.set_data_ptr_noswap(allocate_on(storage.device().index(), nbytes));
    storage.set_nbytes(nbytes);
  }
};

}  // namespace

extern "C" void install(decltype(python) callback) {
  python = callback;
  impl::DeviceGuardImplRegistrar(TYPE, new Guard);
  SetAllocator(TYPE, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

extern "C" int devices_with_contexts() { return contexts; }

extern "C" size_t pinned_bytes() {
  std::lock_guard<std::mutex> lock(pinning);
  size_t total = 0;
  for (auto& block : pinned) total += block.second;
  return total;
}

// Turns a new CPU tensor into one of the same form on a device, with no values.
extern "C" void move_to_device(TensorImpl* tensor, int index) {
  size_t nbytes = tensor->storage().nbytes();
  auto memory = allocate_on(index, nbytes);
  tensor->_change_backend_component_keys(memory.device());
  tensor->set_storage_keep_dtype(
      Storage(Storage::use_byte_size_t(), nbytes, std::move(memory), &device_memory, true));
}

// Points a CPU tensor at a device tensor's memory. Returns false if that has been freed.
extern "C" bool view_on_host(TensorImpl* view, TensorImpl* tensor) {
  view->set_storage_keep_dtype(*(Storage*)tensor->storage().data_ptr().get_context());
  view->set_sizes_and_strides(tensor->sizes(), tensor->strides(), tensor->storage_offset());
  return tensor->storage().nbytes() || !tensor->numel();
}
