package e2e_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
)

const modelRoot = workDir + "/model"

type inode struct {
	kind    string // "directory", "file" or "link"
	mode    int
	content string // or a link's target
}

// fileModel predicts what testdata/tools/edit.c lists. Each of its steps changes the model and
// returns the arguments that make edit do the same, or nil if the step does not apply.
type fileModel struct {
	names  map[string]int // hard links share an index into inodes
	inodes []inode
}

func newFileModel(b box) fileModel {
	b.t.Helper()
	b.edit("mkdir", modelRoot)
	return fileModel{map[string]int{modelRoot: 0}, []inode{{kind: "directory", mode: 0o755}}}
}

func (b box) edit(arguments ...string) string {
	b.t.Helper()
	return b.sh(`exec `+programs+`/edit "$@"`, arguments...)
}

func (b box) listModelFiles() []string {
	b.t.Helper()
	return slices.Sorted(strings.SplitSeq(b.edit("list", modelRoot), "\n"))
}

func (m *fileModel) clone() fileModel { return fileModel{maps.Clone(m.names), slices.Clone(m.inodes)} }

func (m *fileModel) list() (lines []string) {
	links := map[int]int{}
	for _, index := range m.names {
		links[index]++
	}
	for path, index := range m.names {
		switch node := m.inodes[index]; node.kind {
		case "directory":
			lines = append(lines, fmt.Sprintf("%s directory %o", path, node.mode))
		case "link":
			lines = append(lines, fmt.Sprintf("%s link to %s", path, node.content))
		default:
			lines = append(lines, fmt.Sprintf("%s file %o, %d names: %s", path, node.mode, links[index], node.content))
		}
	}
	slices.Sort(lines)
	return lines
}

func pick[T any](random *rand.Rand, choices []T) (choice T, ok bool) {
	if len(choices) == 0 {
		return choice, false
	}
	return choices[random.IntN(len(choices))], true
}

func within(path, dir string) bool { return strings.HasPrefix(path+"/", dir+"/") }

// existing picks a path of one of the kinds, other than the root.
func (m *fileModel) existing(random *rand.Rand, kinds ...string) (string, bool) {
	return pick(random, slices.DeleteFunc(slices.Sorted(maps.Keys(m.names)), func(path string) bool {
		return path == modelRoot || !slices.Contains(kinds, m.at(path).kind)
	}))
}

// place picks from few names, so that deleted ones come back as other things.
func (m *fileModel) place(random *rand.Rand) (path string, taken bool) {
	dir, ok := m.existing(random, "directory")
	if !ok || random.IntN(3) == 0 {
		dir = modelRoot
	}
	path = dir + "/" + string(rune('a'+random.IntN(10)))
	_, taken = m.names[path]
	return path, taken
}

func (m *fileModel) at(path string) *inode { return &m.inodes[m.names[path]] }

func (m *fileModel) add(random *rand.Rand, verb string, node inode) []string {
	path, taken := m.place(random)
	if taken {
		return nil
	}
	m.names[path] = len(m.inodes)
	m.inodes = append(m.inodes, node)
	return []string{verb, path, node.content}
}

func word(random *rand.Rand) string { return strconv.FormatUint(random.Uint64()>>random.IntN(48), 36) }

func (m *fileModel) create(random *rand.Rand) []string {
	return m.add(random, "write", inode{"file", 0o644, word(random)})
}

func (m *fileModel) mkdir(random *rand.Rand) []string {
	return m.add(random, "mkdir", inode{"directory", 0o755, ""})
}

func (m *fileModel) symlink(random *rand.Rand) []string {
	return m.add(random, "symlink", inode{"link", 0o777, word(random)})
}

func (m *fileModel) edit(random *rand.Rand) []string {
	path, ok := m.existing(random, "file")
	if !ok {
		return nil
	}
	text := word(random)
	if random.IntN(2) == 0 {
		m.at(path).content += text
		return []string{"append", path, text}
	}
	m.at(path).content = text
	return []string{"write", path, text}
}

func (m *fileModel) chmod(random *rand.Rand) []string {
	path, ok := m.existing(random, "file", "directory")
	if !ok {
		return nil
	}
	m.at(path).mode = random.IntN(0o1000)
	return []string{"chmod", path, strconv.FormatInt(int64(m.at(path).mode), 8)}
}

func (m *fileModel) link(random *rand.Rand) []string {
	from, ok := m.existing(random, "file")
	to, taken := m.place(random)
	if !ok || taken {
		return nil
	}
	m.names[to] = m.names[from]
	return []string{"link", from, to}
}

func (m *fileModel) delete(random *rand.Rand) []string {
	target, ok := m.existing(random, "file", "directory", "link")
	if !ok {
		return nil
	}
	maps.DeleteFunc(m.names, func(path string, _ int) bool { return within(path, target) })
	return []string{"delete", target}
}

func (m *fileModel) renameFile(random *rand.Rand) []string { return m.rename(random, "file", "link") }

func (m *fileModel) renameDirectory(random *rand.Rand) []string { return m.rename(random, "directory") }

func (m *fileModel) rename(random *rand.Rand, kinds ...string) []string {
	from, ok := m.existing(random, kinds...)
	to, taken := m.place(random)
	if !ok || within(to, from) {
		return nil
	}
	if taken && (m.names[from] == m.names[to] || m.at(from).kind == "directory" || m.at(to).kind == "directory") {
		return nil
	}
	for path, index := range maps.Clone(m.names) {
		if within(path, from) {
			delete(m.names, path)
			m.names[to+path[len(from):]] = index
		}
	}
	return []string{"rename", from, to}
}

var fileSteps = []struct {
	name   string
	weight int
	step   func(*fileModel, *rand.Rand) []string
}{
	{"create", 6, (*fileModel).create},
	{"mkdir", 6, (*fileModel).mkdir},
	{"edit", 9, (*fileModel).edit},
	{"delete", 4, (*fileModel).delete},
	{"rename a file", 4, (*fileModel).renameFile},
	{"rename a directory", 4, (*fileModel).renameDirectory},
	{"chmod", 3, (*fileModel).chmod},
	{"hard link", 4, (*fileModel).link},
	{"symbolic link", 2, (*fileModel).symlink},
}
