// What torch asks of CUDA's runtime: devices, streams, events and memory.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <mutex>

#include "ordering.h"

namespace simulated {

constexpr int64_t CAPACITY = int64_t{16} << 30;  // bytes of each GPU

// `simulated_cuda.Counts` has the same fields.
struct Counts {
  int64_t operations, waits, pageable_copies, bytes_to_host;
  int64_t memory[GPUS], peak_memory[GPUS], contexts[GPUS];
};

// The state is never destroyed, since tensors may be freed while the process exits. Whoever holds
// the mutex must not copy or drop a tensor, as that may wait for Python's GIL.
inline std::recursive_mutex& mutex = *new std::recursive_mutex;
inline Ordering& ordering = *new Ordering;
inline std::vector<at::Generator>& generators = *new std::vector<at::Generator>;
inline Counts counts{};
inline bool broken = false;  // by a device-side assertion, for good

inline thread_local c10::DeviceIndex current_gpu = 0;
inline thread_local std::array<int, GPUS> current_streams{0, 1};

// Begins each call that needs a GPU. As in CUDA, it makes a context on the thread's current one.
struct Call : std::lock_guard<std::recursive_mutex> {
  explicit Call(int gpu = current_gpu) : lock_guard(mutex) {
    TORCH_CHECK(!broken, "CUDA error: device-side assert triggered");
    counts.contexts[gpu] = 1;
  }
};

inline void host_waits(const Clock& event) {
  ++counts.waits;
  ordering.host_waits(event);
}

inline int number(const c10::Stream& stream) { return stream.id() * GPUS + stream.device_index(); }

inline c10::Stream stream_of(int number) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, number % GPUS), number / GPUS);
}

inline int gpu_of(c10::Device device) {
  TORCH_CHECK(device.index() < GPUS, "CUDA error: invalid device ordinal");
  return device.has_index() ? device.index() : current_gpu;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return GPUS; }
  Device getDevice() const override { return Device(c10::kCUDA, current_gpu); }
  void setDevice(Device device) const override { current_gpu = gpu_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_gpu = device.index(); }
  Device exchangeDevice(Device device) const override {
    return Device(c10::kCUDA, std::exchange(current_gpu, gpu_of(device)));
  }

  Stream getStream(Device device) const override { return stream_of(current_streams[gpu_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream_of(gpu_of(device)); }
  Stream exchangeStream(Stream stream) const override {
    return stream_of(std::exchange(current_streams[stream.device_index()], number(stream)));
  }
  Stream getNewStream(Device device, int) const override {  // from a pool, as in torch
    static int made = 0;
    Call call(gpu_of(device));
    return stream_of((1 + made++ % (STREAMS / GPUS - 1)) * GPUS + gpu_of(device));
  }

  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    Call call(stream.device_index());
    delete static_cast<Clock*>(std::exchange(*event, new Clock(ordering.now(number(stream)))));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    Call call(stream.device_index());
    if (event) ordering.stream_waits(number(stream), *static_cast<Clock*>(event));
  }
  void synchronizeEvent(void* event) const override {
    Call call;
    if (event) host_waits(*static_cast<Clock*>(event));
  }
  void synchronizeStream(const Stream& stream) const override {
    Call call(stream.device_index());
    host_waits(ordering.now(number(stream)));
  }
  void synchronizeDevice(c10::DeviceIndex gpu) const override {
    Call call(gpu);
    Clock all{};
    for (int stream = gpu; stream < STREAMS; stream += GPUS) merge(all, ordering.now(stream));
    host_waits(all);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    std::lock_guard lock(mutex);
    if (Block* block = ordering.find(data.get())) block->recorded.set(number(stream));
  }
};

// Both kinds of memory are the host's. New memory holds NaN, so that a read of it shows.
template <bool pinned>
struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    Call call;
    if (!pinned) {
      int64_t& used = counts.memory[current_gpu];
      TORCH_CHECK_WITH(OutOfMemoryError, used + (int64_t)bytes <= CAPACITY, "CUDA out of memory.");
      counts.peak_memory[current_gpu] = std::max(counts.peak_memory[current_gpu], used += bytes);
    }
    auto* start = static_cast<char*>(c10::alloc_cpu(bytes));
    if (start) {
      std::memset(start, 0xFF, bytes);
      ordering.allocate(start, bytes, pinned ? -1 : current_streams[current_gpu]);
    }
    return {start, start, release, pinned ? c10::kCPU : c10::Device(c10::kCUDA, current_gpu)};
  }

  static void release(void* start) {
    std::lock_guard lock(mutex);
    Block block = ordering.release(static_cast<char*>(start));
    if (!pinned) counts.memory[block.home % GPUS] -= block.bytes;
    c10::free_cpu(start);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

inline Allocator<false>* const device_memory = new Allocator<false>;
inline Allocator<true>* const pinned_memory = new Allocator<true>;

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return GPUS; }
  c10::DeviceIndex deviceCount() const override { return GPUS; }
  c10::DeviceIndex current_device() const override { return current_gpu; }
  c10::DeviceIndex getCurrentDevice() const override { return current_gpu; }
  bool hasPrimaryContext(c10::DeviceIndex gpu) const override { return counts.contexts[gpu]; }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_memory; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  bool isPinnedPtr(const void* address) const override {
    std::lock_guard lock(mutex);
    Block* block = ordering.find(address);
    return block && block->home < 0;
  }
};

}  // namespace simulated
