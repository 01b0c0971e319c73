// What would cost time on a GPU, counted by name: "launch mul", "sync item", "collective allreduce_".
#pragma once

#include <map>
#include <mutex>
#include <string>

inline std::map<std::string, long> counts;
inline std::mutex counts_lock;  // Autograd runs a device's backward pass on a thread of its own.

inline void count(const std::string& what, long times = 1) {
  std::lock_guard<std::mutex> guard(counts_lock);
  counts[what] += times;
}

// One "name=number" a line. Counting then starts again.
inline std::string take_counts() {
  std::lock_guard<std::mutex> guard(counts_lock);
  std::string lines;
  for (const auto& [name, number] : counts) lines += name + "=" + std::to_string(number) + "\n";
  counts.clear();
  return lines;
}
