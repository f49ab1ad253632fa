package store

import (
	"fmt"
	"os"
	"testing"

	"github.com/fxamacker/cbor/v2"
	"github.com/google/go-cmp/cmp"

	"github.com/deltabox/deltabox/internal/kernel"
)

// testdata/format1 is a sandbox's directory as a real daemon wrote it, less its pages. It is never
// regenerated: every release must read it, and a new format gets a directory of its own.
func TestFormat1OpensWhole(t *testing.T) {
	// A field that has been renamed would otherwise be skipped in silence.
	lenient, options := decoding, decoding.DecOptions()
	options.ExtraReturnErrors = cbor.ExtraDecErrorUnknownField
	decoding = must(options.DecMode())
	defer func() { decoding = lenient }()

	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS("testdata/format1")))
	store, err := Open(dir)
	check(t, err)
	records, err := store.Records()
	if check(t, err); len(records) != 1 || records[0].Name != "sample" {
		t.Fatalf("the records are %+v", records)
	}
	tree, err := store.Load(records[0])
	check(t, err)
	s := &saved{Tree: tree, t: t}
	defer s.Close()
	s.expect("first first>second* second>files")

	second := s.Find("second")
	var got []string
	for _, p := range second.Processes.List() {
		got = append(got, fmt.Sprintf("%s %s", p.Command, p.State))
	}
	for _, c := range second.History {
		got = append(got, fmt.Sprintf("%s: %d", c.Line, *c.ExitCode))
	}
	for _, pipe := range second.Processes.Pipes {
		if len(pipe.Data) > 0 {
			got = append(got, string(pipe.Data))
		}
	}
	want := []string{"bash --norc -i ", "sleep 1000 stopped", "kill -STOP $!; (exit 3): 3", "queued\n", `{"score":1}`}
	if diff := cmp.Diff(want, append(got, second.Metadata)); diff != "" {
		t.Errorf("the second checkpoint (-want +got):\n%s", diff)
	}
	for _, p := range second.Processes.Processes {
		if len(p.Memory.Runs(nil, 0, kernel.AddressLimit)) == 0 || len(p.Mappings) == 0 || p.Exe.Path == "" || p.Threads[0].Regs.Rip == 0 {
			t.Errorf("pid %d has lost its memory, mappings, executable or registers", p.Pid)
		}
	}
}
