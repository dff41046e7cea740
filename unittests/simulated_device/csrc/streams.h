// Streams and events. Collectives run on a stream's own thread. Kernels and copies wait for the work that is queued on
// their stream, and then run on the caller's thread.
#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <list>
#include <thread>

#include "common.h"
#include "counters.h"

namespace sim {

using Mark = std::shared_future<void>;  // a point in a stream's queue. An event holds one

void await(const Mark& mark) {
  if (mark.valid()) mark.wait();
}

bool reached(const Mark& mark) {
  return !mark.valid() || mark.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

class Stream {
 public:
  void push(std::function<void()> job) {
    std::lock_guard lock(mutex_);
    if (!last_.valid()) std::thread(&Stream::work, this).detach();
    last_ = jobs_.emplace_back(std::move(job)).get_future().share();
    ready_.notify_one();
  }
  Mark mark() {
    std::lock_guard lock(mutex_);
    return last_;
  }

 private:
  void work() {
    for (;;) {
      std::unique_lock lock(mutex_);
      ready_.wait(lock, [&] { return !jobs_.empty(); });
      auto job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
    }
  }
  std::mutex mutex_;
  std::condition_variable ready_;
  std::deque<std::packaged_task<void()>> jobs_;
  Mark last_;
};

std::mutex registry;                        // guards `streams`, and every event
auto& streams = *new std::list<Stream>(1);  // never destroyed, since their threads outlive Paddle
std::atomic<bool> is_launching;             // a collective

Stream& stream_of(void* handle) { return handle ? *static_cast<Stream*>(handle) : streams.front(); }
void drain(void* stream) { await(stream_of(stream).mark()); }

void drain_all() {
  std::vector<Mark> marks;
  {
    std::lock_guard lock(registry);
    for (auto& stream : streams) marks.push_back(stream.mark());
  }
  for (auto& mark : marks) await(mark);
}

Mark mark_of(C_Event event) {
  std::lock_guard lock(registry);
  return *reinterpret_cast<Mark*>(event);
}

C_Status synchronized() {
  ++counters[SYNCHRONIZATIONS];
  return C_SUCCESS;
}

void add_streams(C_DeviceInterface& api) {
  api.create_stream = [](C_Device, C_Stream* stream) {
    std::lock_guard lock(registry);
    *stream = reinterpret_cast<C_Stream>(&streams.emplace_back());
    return C_SUCCESS;
  };
  api.destroy_stream = [](C_Device, C_Stream) { return C_SUCCESS; };
  api.query_stream = [](C_Device, C_Stream stream) { return reached(stream_of(stream).mark()) ? C_SUCCESS : C_FAILED; };
  api.stream_add_callback = [](C_Device device, C_Stream stream, C_Callback callback, void* data) {
    C_Status status = C_SUCCESS;
    drain(stream);
    callback(device, stream, data, &status);
    return status;
  };
  api.synchronize_stream = [](C_Device, C_Stream stream) {
    drain(stream);
    return synchronized();
  };
  api.synchronize_device = [](C_Device) {
    drain_all();
    return synchronized();
  };
}

void add_events(C_DeviceInterface& api) {
  api.create_event = [](C_Device, C_Event* event) {
    *event = reinterpret_cast<C_Event>(new Mark);
    return C_SUCCESS;
  };
  api.destroy_event = [](C_Device, C_Event event) {
    delete reinterpret_cast<Mark*>(event);
    return C_SUCCESS;
  };
  api.query_event = [](C_Device, C_Event event) { return reached(mark_of(event)) ? C_SUCCESS : C_FAILED; };
  api.record_event = [](C_Device, C_Stream stream, C_Event event) {
    std::lock_guard lock(registry);
    *reinterpret_cast<Mark*>(event) = stream_of(stream).mark();
    return C_SUCCESS;
  };
  api.stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    counters[OVERLAPS] += is_launching;
    const Mark mark = mark_of(event);
    if (!reached(mark)) stream_of(stream).push([mark] { mark.wait(); });
    return C_SUCCESS;
  };
  api.synchronize_event = [](C_Device, C_Event event) {
    await(mark_of(event));
    return synchronized();
  };
}

}  // namespace sim
