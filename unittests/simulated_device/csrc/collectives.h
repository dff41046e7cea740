// The collectives that Paddle's XCCL process group calls. Each is queued on its stream, and starts SIM_DELAY_MS late.
#pragma once

#include <map>
#include <utility>

#include "communicator.h"

namespace sim {

C_Status launch(C_CCLComm handle, C_Stream stream, std::function<void(Communicator&)> job) {
  auto* comm = reinterpret_cast<Communicator*>(handle);
  ++counters[COLLECTIVES];
  if (is_skipping) return C_SUCCESS;
  std::lock_guard lock(comm->mutex);
  is_launching = true;
  usleep(1000 * setting("SIM_LAUNCH_MS", 0));
  is_launching = false;
  stream_of(stream).push([=, before = comm->last] {
    await(before);
    usleep(1000 * setting("SIM_DELAY_MS", 0));
    job(*comm);
  });
  comm->last = stream_of(stream).mark();
  return C_SUCCESS;
}

// Sends and receives between group_start and group_end make progress together.
thread_local int group_depth = 0;
thread_local std::map<std::pair<C_CCLComm, C_Stream>, Messages> grouped;

C_Status flush_group() {
  if (group_depth) return C_SUCCESS;
  for (auto& [where, messages] : std::exchange(grouped, {}))
    launch(where.first, where.second, [all = messages](Communicator& c) { c.exchange("send/recv", all); });
  return C_SUCCESS;
}

template <bool outgoing>
C_Status post(void* data, size_t count, C_DataType type, size_t peer, C_CCLComm comm, C_Stream stream) {
  grouped[{comm, stream}].push_back({outgoing, peer, host(data), bytes(count, type)});
  return flush_group();
}

void add_collectives(C_DeviceInterface& api) {
  api.xccl_get_unique_id_size = [](size_t* size) {
    *size = 64;
    return C_SUCCESS;
  };
  api.xccl_get_unique_id = [](C_CCLRootId* id) {
    snprintf(static_cast<char*>(id->data), id->sz, "/sim-%d-%ld", getpid(), Clock::now().time_since_epoch().count());
    return C_SUCCESS;
  };
  api.xccl_comm_init_rank = join;
  api.xccl_destroy_comm = [](C_CCLComm comm) {
    await(reinterpret_cast<Communicator*>(comm)->last);
    return C_SUCCESS;
  };
  api.xccl_group_start = [] {
    ++group_depth;
    return C_SUCCESS;
  };
  api.xccl_group_end = [] {
    --group_depth;
    return flush_group();
  };
  api.xccl_send = post<true>;
  api.xccl_recv = post<false>;
  api.xccl_all_reduce = [](void* from, void* to, size_t n, C_DataType type, C_CCLReduceOp op, C_CCLComm comm,
                           C_Stream s) {
    return launch(comm, s,
                  [=](Communicator& c) { c.reduce("all_reduce", host(from), 0, host(to), n, type, op, 0, c.size); });
  };
  api.xccl_reduce = [](void* from, void* to, size_t n, C_DataType type, C_CCLReduceOp op, size_t root, C_CCLComm comm,
                       C_Stream s) {
    return launch(comm, s,
                  [=](Communicator& c) { c.reduce("reduce", host(from), 0, host(to), n, type, op, root, root + 1); });
  };
  api.xccl_reduce_scatter = [](void* from, void* to, size_t n, C_DataType type, C_CCLReduceOp op, C_CCLComm comm,
                               C_Stream s) {
    return launch(comm, s, [=](Communicator& c) {
      c.reduce("reduce_scatter", host(from), bytes(n, type), host(to), n, type, op, 0, c.size);
    });
  };
  api.xccl_all_gather = [](void* from, void* to, size_t n, C_DataType type, C_CCLComm comm, C_Stream s) {
    return launch(comm, s, [=, length = bytes(n, type)](Communicator& c) {
      Messages messages;
      for (size_t r = 0; r < c.size; ++r)
        messages.insert(messages.end(), {{true, r, host(from), length}, {false, r, host(to) + r * length, length}});
      c.exchange("all_gather", messages);
    });
  };
  api.xccl_broadcast = [](void* data, size_t n, C_DataType type, size_t root, C_CCLComm comm, C_Stream s) {
    return launch(comm, s, [=](Communicator& c) {
      Messages messages;
      for (size_t r = 0; r < c.size; ++r)
        if (r != c.rank && (c.rank == root || r == root))
          messages.push_back({c.rank == root, r, host(data), bytes(n, type)});
      c.exchange("broadcast", messages);
    });
  };
}

}  // namespace sim
