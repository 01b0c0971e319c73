// What torch asks of any device: memory, a current index, and streams. All work is done at once, so streams are idle.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>

#include "counts.h"

using namespace c10;

constexpr auto FAKE = DeviceType::PrivateUse1;
constexpr size_t ALIGNMENT = 512;  // As CUDA's allocator has.

inline thread_local DeviceIndex current_index = 0;
inline long bytes_in_use = 0, peak_bytes = 0;

inline void note_bytes(long change) {
  std::lock_guard<std::mutex> guard(counts_lock);
  bytes_in_use += change;
  peak_bytes = std::max(peak_bytes, bytes_in_use);
}

// An allocation's size stands in front of its data. New memory is filled with NaNs, to show a read before a write.
struct FakeAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, Device(FAKE, current_index)};
    auto* start = static_cast<char*>(aligned_alloc(ALIGNMENT, (size / ALIGNMENT + 2) * ALIGNMENT));
    *reinterpret_cast<long*>(start) = size;
    note_bytes(size);
    void* data = memset(start + ALIGNMENT, 0xFF, size);
    return {data, data, release, Device(FAKE, current_index)};
  }

  static void release(void* data) {
    auto* start = static_cast<char*>(data) - ALIGNMENT;
    note_bytes(-*reinterpret_cast<long*>(start));
    free(start);
  }

  DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
inline FakeAllocator fake_allocator;

inline void resize_storage(const Storage& storage, size_t size) {
  DeviceGuard guard(storage.device());
  auto data = fake_allocator.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes())) memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

struct FakeGuard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return FAKE; }
  DeviceIndex deviceCount() const noexcept override { return 4; }
  Device getDevice() const override { return Device(FAKE, current_index); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }

  Device exchangeDevice(Device device) const override {
    auto was = getDevice();
    setDevice(device);
    return was;
  }

  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }

  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, const DeviceIndex) const noexcept override {}

  void synchronizeStream(const Stream&) const override { count("sync stream"); }
  void synchronizeEvent(void*) const override { count("sync event"); }
  void synchronizeDevice(const DeviceIndex) const override { count("sync device"); }
};

struct FakeHooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void*) const override { return true; }  // All host memory counts as pinned.
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  Device getDeviceFromPtr(void*) const override { return Device(FAKE, current_index); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override { resize_storage(storage, size); }
};
