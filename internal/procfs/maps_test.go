package procfs

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// printed is a path as maps shows it.
func printed(path string) string { return strings.ReplaceAll(path, "\n", `\012`) }

func TestMapsAndSmapsAgreeOnAChild(t *testing.T) {
	for _, name := range awkwardNames {
		c := newChild(t, name).start(t)
		c.stop(t)
		maps, smaps := must(c.Maps()), must(c.Smaps())
		for i := range smaps {
			m := &smaps[i]
			expect(t, m.Name+" being writable", slices.Contains(strings.Fields(m.Flags), "wr"), m.Prot&unix.PROT_WRITE != 0)
			m.Flags = ""
		}
		if !slices.Equal(maps, smaps) {
			t.Fatalf("Maps is %v, and Smaps %v", maps, smaps)
		}
		layout := must(c.Stat()).Layout
		expect(t, "the code's name", mappingAt(t, maps, layout.StartCode).Name, printed(c.cmd.Path))
		expect(t, "the code's protection", mappingAt(t, maps, layout.StartCode).Prot, unix.PROT_READ|unix.PROT_EXEC)
		expect(t, "the stack's name", mappingAt(t, maps, layout.StartStack).Name, "[stack]")
	}
}

func mappingAt(t *testing.T, all []Mapping, addr uint64) Mapping {
	t.Helper()
	i := slices.IndexFunc(all, func(m Mapping) bool { return m.Start <= addr && addr < m.End })
	if i < 0 {
		t.Fatalf("nothing is mapped at %#x", addr)
	}
	return all[i]
}

func TestEveryFieldOfManyMappings(t *testing.T) {
	const size = 4096
	// Unlike those of overlayfs and Btrfs, tmpfs's files have the same device in maps and in stat.
	dir := must(os.MkdirTemp("/dev/shm", "procfs"))
	defer os.RemoveAll(dir)
	var want []Mapping
	for _, name := range awkwardNames {
		file := must(os.Create(filepath.Join(must(filepath.EvalSymlinks(dir)), name)))
		defer file.Close()
		var stat unix.Stat_t
		check(t, unix.Fstat(int(file.Fd()), &stat))
		for i := range 64 {
			m := Mapping{Offset: uint64(i) << 28, Prot: i % 4, Shared: i%8 < 4, Dev: stat.Dev, Inode: stat.Ino, Name: printed(file.Name())}
			flags := unix.MAP_PRIVATE
			if m.Shared {
				flags = unix.MAP_SHARED
			}
			memory := must(unix.Mmap(int(file.Fd()), int64(m.Offset), size, m.Prot, flags))
			defer func() { check(t, unix.Munmap(memory)) }()
			m.Start = uint64(uintptr(unsafe.Pointer(unsafe.SliceData(memory))))
			m.End = m.Start + size
			want = append(want, m)
		}
	}
	got := must(Process(os.Getpid()).Maps())
	for _, m := range want {
		expect(t, "a mapping", mappingAt(t, got, m.Start), m)
	}
}
