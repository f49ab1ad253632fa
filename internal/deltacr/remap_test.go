package deltacr

import (
	"maps"
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/kernel"
)

var someFiles = []*MappedFile{nil, nil, {Path: "/a", Identity: Identity{Inode: 1}}, {Path: "/b", Identity: Identity{Inode: 2}}}

func randomMappings(random *rand.Rand) (all []Mapping) {
	for start := uint64(0); start < 24*kernel.PageSize; {
		m := Mapping{Start: start, End: start + (1+random.Uint64N(5))*kernel.PageSize, Prot: unix.PROT_READ << random.IntN(2), File: someFiles[random.IntN(len(someFiles))]}
		if m.File != nil {
			m.Offset, m.Flags = start+random.Uint64N(2)*kernel.PageSize, []MappingFlags{0, 0, shared | follows}[random.IntN(3)]
		} else if random.IntN(4) == 0 {
			m.Flags = dontFork
		}
		if start = m.End; random.IntN(5) > 0 {
			all = append(all, m)
		}
	}
	return all
}

// pagesOf describes each page by a mapping of its own.
func pagesOf(mappings ...Mapping) map[uint64]Mapping {
	all := map[uint64]Mapping{}
	for _, m := range mappings {
		for addr := m.Start; addr < m.End; addr += kernel.PageSize {
			page := Mapping{Prot: m.Prot, Flags: m.Flags, File: m.File}
			if m.File != nil {
				page.Offset = m.Offset + addr - m.Start
			}
			all[addr] = page
		}
	}
	return all
}

func TestRemappingReachesTheTarget(t *testing.T) {
	for seed := range uint64(3000) {
		random := rand.New(rand.NewPCG(seed, 0))
		live, target, switching := randomMappings(random), randomMappings(random), random.IntN(2) == 0
		var areas []area
		var useless []Mapping
		for _, m := range live {
			a := area{Mapping: m, tracked: m.private() && random.IntN(6) > 0, foreign: random.IntN(8) == 0}
			if areas = append(areas, a); a.foreign || a.private() && !a.tracked || switching && a.Flags&follows != 0 {
				useless = append(useless, m)
			}
		}
		plan, err := planRemapping(areas, target, switching)
		if err != nil {
			t.Fatal(err)
		}
		space := pagesOf(live...)
		maps.DeleteFunc(space, func(addr uint64, _ Mapping) bool { return plan.unmap.contains(addr) })
		for addr := range pagesOf(useless...) {
			if _, kept := space[addr]; kept {
				t.Fatalf("seed %d: the page at %#x is kept, though its content is unknown", seed, addr)
			}
		}
		for addr, wanted := range pagesOf(plan.protect...) {
			page := space[addr]
			page.Prot = wanted.Prot
			space[addr] = page
		}
		for addr, page := range pagesOf(plan.create...) {
			if _, taken := space[addr]; taken {
				t.Fatalf("seed %d: the page at %#x is mapped twice", seed, addr)
			}
			space[addr] = page
		}
		if !maps.Equal(space, pagesOf(target...)) {
			t.Fatalf("seed %d: %+v does not turn %+v into %+v", seed, plan, areas, target)
		}
	}
}

func TestRemappingLeavesWhatIsRight(t *testing.T) {
	for seed := range uint64(200) {
		target := randomMappings(rand.New(rand.NewPCG(seed, 0)))
		var areas []area
		for _, m := range target {
			areas = append(areas, area{Mapping: m, tracked: m.private()})
		}
		if plan, err := planRemapping(areas, target, false); err != nil || !plan.empty() {
			t.Fatalf("seed %d: the plan is %+v, with error %v", seed, plan, err)
		}
	}
}
