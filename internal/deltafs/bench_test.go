package deltafs

import (
	"fmt"
	"os"
	"slices"
	"testing"
	"time"
)

// newRepository returns a sandbox on the default base with a checkpointed tree of small files.
func newRepository(b *testing.B, files int) *box {
	b.Helper()
	box := createBox(b, openTestStore(b, b.TempDir(), inImage), testSpec(""))
	for i := range files {
		check(b, os.MkdirAll(box.at(fmt.Sprintf("repo/%d", i/20)), 0o755))
		box.write(fmt.Sprintf("repo/%d/%d", i/20, i%20), "content")
	}
	box.freeze()
	return box
}

// measure times only the operation, and gives the guest a pause after editing three files.
func measure(b *testing.B, box *box, pause time.Duration, operation func()) {
	b.Helper()
	var times []time.Duration
	for i := 0; b.Loop(); i++ {
		for j := range 3 {
			box.write(fmt.Sprintf("repo/%d/%d", (i*3+j)%300, i%20), fmt.Sprint(i))
		}
		time.Sleep(pause)
		start := time.Now()
		operation()
		times = append(times, time.Since(start))
	}
	slices.Sort(times)
	b.ReportMetric(float64(times[len(times)/2].Microseconds()), "p50-µs")
	b.ReportMetric(float64(times[len(times)*99/100].Microseconds()), "p99-µs")
}

func BenchmarkSwitch(b *testing.B) {
	const pause = 3 * time.Millisecond
	for _, files := range []int{6500, 65000} {
		b.Run(fmt.Sprint(files), func(b *testing.B) {
			box := newRepository(b, files)
			run := func(name string, pause time.Duration, operation func()) {
				b.Run(name, func(b *testing.B) { measure(b, box, pause, operation) })
			}
			run("freeze", pause, func() { box.freeze() })
			run("freeze-back-to-back", 0, func() { box.freeze() })
			run("restore-last", pause, func() { box.restore(box.Layers()) })
			root := box.Layers()
			run("freeze-then-restore-parent", pause, func() { box.freeze(); box.restore(root) })
			targets := []Layers{box.freeze(), box.freeze()}
			run("restore-other", pause, func() { slices.Reverse(targets); box.restore(targets[0]) })
			box.write("repo/0/0", "held")
			run("freeze-holding", pause, func() { box.freeze("/repo/0/0"); check(b, box.Settle()) })
		})
	}
}

func BenchmarkUnchanged(b *testing.B) {
	box := newRepository(b, 1)
	b.Run("Changed", func(b *testing.B) {
		for b.Loop() {
			must(box.Changed())
		}
	})
	b.Run("BaseChanged", func(b *testing.B) {
		for b.Loop() {
			box.BaseChanged()
		}
	})
}

func BenchmarkCreate(b *testing.B) {
	s := openTestStore(b, b.TempDir(), inImage)
	for b.Loop() {
		check(b, must(s.Create(testSpec(""))).Close())
	}
}
