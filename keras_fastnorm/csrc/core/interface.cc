// The settings' part of fastnorm.h.
#include "core/isa.h"
#include "core/thread_pool.h"
#include "fastnorm.h"
#include "gemm/table.h"

void fastnorm_set_threads(int count) { fastnorm::set_thread_count(count); }

int fastnorm_threads() { return fastnorm::thread_count(); }

void fastnorm_borrow_team(fastnorm_team team) { fastnorm::borrow_team(team); }

const char* fastnorm_isa() { return fastnorm::active_isa().name; }

bool fastnorm_select_isa(const char* name) { return name && fastnorm::select_isa(name); }

const char* fastnorm_supported_isa(int index) {
  for (const fastnorm::Isa* const* isa = fastnorm::supported_isas(); *isa; ++isa) {
    if (index-- == 0) return (*isa)->name;
  }
  return nullptr;
}

const char* fastnorm_supported_tile(int index) {
  for (const fastnorm::RoundedTile* const* tile = fastnorm::supported_tiles(); *tile; ++tile) {
    if (index-- == 0) return (*tile)->name;
  }
  return nullptr;
}

void fastnorm_watch_tasks(fastnorm_watcher watcher) { fastnorm::watch_tasks(watcher); }
