package deltacr

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// spansOfBits is the model: address n is in the set if bit n is.
func spansOfBits(bits uint64) (s spans) {
	for n := range uint64(64) {
		if bits>>n&1 == 0 {
			continue
		}
		if last := len(s) - 1; last >= 0 && s[last].end == n {
			s[last].end++
		} else {
			s = append(s, span{n, n + 1})
		}
	}
	return s
}

func TestSpansAreSets(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	some := func() uint64 { return random.Uint64() & random.Uint64() >> random.IntN(70) << random.IntN(8) }
	for range 5000 {
		x, y := some(), ^some()<<random.IntN(70)
		a, b := spansOfBits(x), spansOfBits(y)
		for name, c := range map[string]struct {
			got  spans
			want uint64
		}{
			"union": {a.union(b), x | y}, "intersection": {a.intersect(b), x & y}, "difference": {a.minus(b), x &^ y},
			"first operand afterwards": {a, x}, "second operand afterwards": {b, y},
		} {
			if !slices.Equal(c.got, spansOfBits(c.want)) {
				t.Fatalf("of %b and %b, the %s is %v, want %v", x, y, name, c.got, spansOfBits(c.want))
			}
		}
		gap, bridged := random.Uint64N(6), x
		for i := 1; i < len(a); i++ {
			if width := a[i].start - a[i-1].end; width < gap {
				bridged |= (1<<width - 1) << a[i-1].end
			}
		}
		if got := a.bridged(gap); !slices.Equal(got, spansOfBits(bridged)) {
			t.Fatalf("%v bridged by %d is %v", a, gap, got)
		}
		if n := random.Uint64N(66); a.contains(n) != (x>>n&1 != 0) {
			t.Fatalf("%v contains %d: %v", a, n, a.contains(n))
		}
	}
}
