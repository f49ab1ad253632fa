package e2e_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// worker predicts one process of testdata/tools/worker.c.
type worker struct {
	parent int
	// birth is the step that started it, and execs those at which it has exec'd. They tell it from
	// a process of another branch that has the same pid.
	birth int
	execs []int
	slots [6][]uint32 // the seed of each page; zero for an empty one
}

// processModel is by pid.
type processModel map[int]*worker

func (w *worker) clone() *worker {
	clone := *w
	clone.execs = slices.Clone(w.execs)
	for i, pages := range w.slots {
		clone.slots[i] = slices.Clone(pages)
	}
	return &clone
}

func (w *worker) dump(pid int) string {
	lines := []string{fmt.Sprintf("main: pid %d, parent %d", pid, w.parent)}
	for slot, pages := range w.slots {
		if len(pages) > 0 {
			lines = append(lines, fmt.Sprintf("main: slot %d %v", slot, pages))
		}
	}
	return strings.Join(lines, "\n")
}

func (m processModel) clone() processModel {
	clone := processModel{}
	for pid, w := range m {
		clone[pid] = w.clone()
	}
	return clone
}

func (m processModel) pids() []int { return slices.Sorted(maps.Keys(m)) }

func (m processModel) parents() map[int]int {
	parents := map[int]int{}
	for pid, w := range m {
		parents[pid] = w.parent
	}
	return parents
}

func (m processModel) kill(pid int) {
	delete(m, pid)
	for _, w := range m {
		if w.parent == pid {
			w.parent = 1
		}
	}
}

// verdict is what a rollback that is forced to be in place has to do.
type verdict int

const (
	mustPatch verdict = iota
	mayRefuse
	mustRefuse
)

func (m processModel) judge(target processModel) (result verdict) {
	for pid, wanted := range target {
		switch live := m[pid]; {
		case live == nil, live.hasExecedSince(wanted):
			return mustRefuse
		case live.birth != wanted.birth, !slices.Equal(live.execs, wanted.execs), live.parent != wanted.parent:
			result = mayRefuse
		}
	}
	return result
}

func (w *worker) hasExecedSince(earlier *worker) bool {
	return w.birth == earlier.birth && len(w.execs) > len(earlier.execs) && slices.Equal(w.execs[:len(earlier.execs)], earlier.execs)
}
