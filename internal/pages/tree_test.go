package pages

import (
	"flag"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/deltabox/deltabox/internal/kernel"
)

var seed = flag.Uint64("seed", 1, "seed of the random tests")

const page = kernel.PageSize

// model maps the address of each page that is not Absent to its slot.
type model map[uint64]Slot

func (m model) with(runs []Run) model {
	next := model{}
	maps.Copy(next, m)
	for _, r := range runs {
		if r.Slot == Absent {
			maps.DeleteFunc(next, func(addr uint64, _ Slot) bool { return r.Start <= addr && addr < r.End })
			continue
		}
		for addr, slot := r.Start, r.Slot; addr < r.End; addr += page {
			if next[addr] = slot; slot != Unknown {
				slot++
			}
		}
	}
	return next
}

// changes returns the longest runs that cover exactly the pages in which target differs.
func (m model) changes(target model, start, end uint64) (runs []Run) {
	either := maps.Clone(m)
	maps.Copy(either, target)
	var continues Slot
	for _, addr := range slices.Sorted(maps.Keys(either)) {
		slot := target[addr]
		if slot == m[addr] || addr < start || addr >= end {
			continue
		}
		if n := len(runs); n > 0 && runs[n-1].End == addr && slot == continues {
			runs[n-1].End += page
		} else {
			runs = append(runs, Run{addr, addr + page, slot})
		}
		if continues = slot; slot != Absent && slot != Unknown {
			continues++
		}
	}
	return runs
}

// randomAddress stays near the places where nodes of each level meet.
func randomAddress(r *rand.Rand) uint64 {
	const reach = 2 * fan
	edges := []uint64{reach * page, leafSpan * fan, leafSpan << (2 * fanBits), leafSpan << (3 * fanBits), rootSpan / fan, kernel.AddressLimit}
	return edges[r.IntN(len(edges))] - reach*page + r.Uint64N(2*reach)*page
}

func randomRun(r *rand.Rand) Run {
	start := randomAddress(r)
	run := Run{Start: start, End: start + r.Uint64N(1<<r.IntN(9))*page}
	switch n := r.IntN(20); {
	case n == 0:
		run.End = max(start, randomAddress(r)) // as when a huge reservation is unmapped
	case n < 4: // Absent
	case n < 7:
		run.Slot = Unknown
	case n < 12:
		run.Slot = 1 + Slot(start/page%1024) // often what is there already, or continues its neighbour
	default:
		run.Slot = 1 + Slot(r.IntN(1<<20))
	}
	return run
}

func expectRuns(t *testing.T, what string, got, want []Run) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("%s is %x, want %x", what, got, want)
	}
}

func TestTreesAgreeWithAMap(t *testing.T) {
	r := rand.New(rand.NewPCG(*seed, 0))
	trees, models := []Tree{{}}, []model{{}}
	for range 600 {
		parent := len(trees) - 1 - r.IntN(min(len(trees), 4))
		runs := make([]Run, r.IntN(6))
		for i := range runs {
			runs[i] = randomRun(r)
		}
		tree, want := trees[parent].With(runs), models[parent].with(runs)
		trees, models = append(trees, tree), append(models, want)

		start, end := randomAddress(r), randomAddress(r)
		expectRuns(t, "Runs", tree.Runs(nil, start, end), model{}.changes(want, start, end))
		other := r.IntN(len(trees))
		changes := trees[other].Changes(tree)
		expectRuns(t, "Changes", changes, models[other].changes(want, 0, rootSpan))
		expectRuns(t, "what the changes leave out", trees[other].With(changes).Changes(tree), nil)
	}
	for i, tree := range trees {
		expectRuns(t, "an earlier tree", tree.Runs(nil, 0, rootSpan), model{}.changes(models[i], 0, rootSpan))
	}
}

// unshared counts the nodes of n that are not also other's.
func unshared(n, other *node) int {
	if n == nil || n == other {
		return 0
	}
	count := 1
	if n.children != nil {
		for i, child := range n.children {
			count += unshared(child, other.branch()[i])
		}
	}
	return count
}

func TestTreesShareWhatTheyHaveInCommon(t *testing.T) {
	const levels, start = 6, 1 << 30
	large := Tree{}.With([]Run{{start, start + 100_000*page, 1}})
	for _, c := range []struct {
		name string
		run  Run
		want int
	}{
		{"one new page", Run{start + 77*page, start + 78*page, 500_000}, levels},
		{"the same slots again", Run{start + 10*page, start + 5000*page, 11}, 0},
		{"dropping what is absent", Run{0, start, Absent}, 0},
		{"an empty run", Run{start, start, Unknown}, 0},
	} {
		if got := unshared(large.With([]Run{c.run}).root, large.root); got != c.want {
			t.Errorf("%s made %d nodes, want %d", c.name, got, c.want)
		}
	}
}
