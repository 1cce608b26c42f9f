// Which work on the simulated GPUs is sure to come before which. It knows nothing of torch.
//
// All work is really done at once, in the calling thread. Each stream keeps a vector clock of the
// work that a real GPU would have finished by then, and each block of memory its last uses. A use
// that is not ordered after an earlier one is a race, whatever a real GPU's timing would have been.
#pragma once

#include <algorithm>
#include <array>
#include <bitset>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <string>
#include <vector>

namespace simulated {

constexpr int GPUS = 2;
constexpr int STREAMS = 64;  // stream i is on GPU i % GPUS, and the first ones are the defaults

using Clock = std::array<uint64_t, STREAMS>;  // by stream: how many of its operations are done

inline void merge(Clock& into, const Clock& from) {
  for (int i = 0; i < STREAMS; ++i) into[i] = std::max(into[i], from[i]);
}

// Appends a line to the file that the tests watch.
inline void report(const std::string& text) {
  const char* path = std::getenv("SIMULATED_GPU_REPORTS");
  FILE* file = path ? std::fopen(path, "a") : nullptr;
  std::fprintf(file ? file : stderr, "%s\n", text.c_str());
  if (file) std::fclose(file);
}

struct Block {
  size_t bytes;
  int home;  // the stream whose later allocations may reuse it, or -1 for pinned host memory
  Clock written{}, used{};
  std::bitset<STREAMS> recorded{};  // by `record_stream`
  std::string last = "its allocation";
};

class Ordering {
 public:
  std::map<char*, Block> blocks;

  // The block that holds this address, or null for pageable host memory.
  Block* find(const void* address) {
    auto after = blocks.upper_bound((char*)address);
    if (after == blocks.begin()) return nullptr;
    auto& [start, block] = *--after;
    return (char*)address < start + block.bytes ? &block : nullptr;
  }

  // The memory's last owner may still be at work on `home`, so that counts as a write.
  void allocate(char* start, size_t bytes, int home) {
    Block& block = blocks[start] = Block{bytes, home};
    if (home >= 0) block.written[home] = block.used[home] = streams_[home][home];
  }

  // torch holds pinned memory back until its copies end, so only a GPU's can be freed too early.
  Block release(char* start) {
    Block block = std::move(blocks.extract(start).mapped());
    copies_.remove_if([&](auto& copy) { return start <= copy.to && copy.to < start + block.bytes; });
    for (int other = 0; other < STREAMS && block.home >= 0; ++other) {
      if (!block.recorded[other] && block.used[other] > now(block.home)[other])
        report("early free: " + describe(block, other) + ", and record_stream was not called");
    }
    return block;
  }

  // What is sure to be done before the next operation on this stream starts.
  const Clock& now(int stream) {
    merge(streams_[stream], host_);
    return streams_[stream];
  }

  void launch(int stream) { ++streams_[stream][stream]; }

  void use(Block& block, int stream, bool writes, const std::string& operation) {
    const Clock &done = now(stream), &before = writes ? block.used : block.written;
    for (int other = 0; other < STREAMS; ++other) {
      if (before[other] > done[other])
        report("race: " + operation + (writes ? " writes" : " reads") + " on stream " +
               std::to_string(stream) + ", while " + describe(block, other));
    }
    block.used[stream] = done[stream];
    if (writes) block.written[stream] = done[stream];
    block.last = operation;
  }

  void stream_waits(int stream, const Clock& event) { merge(streams_[stream], event); }

  void host_waits(const Clock& event) {
    merge(host_, event);
    copies_.remove_if([&](auto& copy) {
      bool ended = copy.tick <= host_[copy.stream];
      if (ended) std::memcpy(copy.to, copy.data.data(), copy.data.size());
      return ended;
    });
  }

  // Until the host has waited for this copy, it finds NaN in the place of these bytes.
  void withhold(char* to, size_t bytes, int stream) {
    copies_.push_back({to, {to, to + bytes}, stream, streams_[stream][stream]});
    std::memset(to, 0xFF, bytes);
  }

  void host_reads(const Block& block) {
    for (int stream = 0; stream < STREAMS; ++stream) {
      if (block.written[stream] > host_[stream])
        report("early read: the host reads, while " + describe(block, stream));
    }
  }

 private:
  struct Copy {
    char* to;
    std::vector<char> data;
    int stream;
    uint64_t tick;
  };

  static std::string describe(const Block& block, int stream) {
    return "stream " + std::to_string(stream) + " may still be at work on these " +
           std::to_string(block.bytes) + " bytes (last used by " + block.last + ")";
  }

  std::array<Clock, STREAMS> streams_{};
  Clock host_{};  // what some thread has waited for
  std::list<Copy> copies_;
};

}  // namespace simulated
