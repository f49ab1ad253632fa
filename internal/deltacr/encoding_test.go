package deltacr

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/fxamacker/cbor/v2"

	"github.com/deltabox/deltabox/internal/kernel"
	"github.com/deltabox/deltabox/internal/pages"
)

// randomChild has some of its parent's processes, changed or not, a new one and a zombie.
func randomChild(random *rand.Rand, parent *State) *State {
	child := &State{Processes: []*Process{{Kin: Kin{Zombie: true}}}}
	for _, before := range append(slices.Clone(parent.Processes), &Process{Image: 1 + random.Uint64N(1<<50), Exe: someFiles[2]}) {
		if before.Zombie || random.IntN(5) == 0 {
			continue
		}
		p := *before
		if random.IntN(2) == 0 {
			p.Mappings = randomMappings(random)
		}
		for range random.IntN(4) {
			start := random.Uint64N(200) * kernel.PageSize
			slot := pages.Slot(random.IntN(2) * random.IntN(1000))
			p.Memory = p.Memory.With([]pages.Run{{Start: start, End: start + random.Uint64N(90)*kernel.PageSize, Slot: slot}})
		}
		child.Processes = append(child.Processes, &p)
	}
	return child
}

func sameMapping(a, b Mapping) bool {
	sameFile := a.File.same(b.File)
	a.File, b.File = nil, nil
	return sameFile && a == b
}

func TestAChainOfStatesSurvivesEncoding(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	saved, loaded := new(State), new(State)
	for step := range 500 {
		next := randomChild(random, saved)
		encoded, err := cbor.Marshal(next.Store(saved))
		if err != nil {
			t.Fatal(err)
		}
		var stored Stored
		if err := cbor.Unmarshal(encoded, &stored); err != nil {
			t.Fatal(err)
		}
		if loaded, err = stored.Load(loaded); err != nil {
			t.Fatal(err)
		}
		if saved = next; !slices.EqualFunc(loaded.Processes, saved.Processes, func(a, b *Process) bool {
			return a.Kin == b.Kin && a.Image == b.Image && a.Exe.same(b.Exe) &&
				slices.EqualFunc(a.Mappings, b.Mappings, sameMapping) && len(a.Memory.Changes(b.Memory)) == 0
		}) {
			t.Fatalf("step %d: %+v is not loaded as it was saved", step, stored.Spaces)
		}
	}
}
