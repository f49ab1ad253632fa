package shell

import (
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
)

// Encode returns what the caller writes to a line's source pipe.
//
// The length comes first, so that bash never runs half a line. The rest is ASCII for `printf %b`, so
// that it reads the same in every locale.
func Encode(line string) []byte {
	switch {
	case strings.ContainsRune(line, 0):
		line = `builtin echo 'bash: the line contains a NUL byte' >&2; exit 2`
	case !hasCommand(line):
		// Otherwise it would repeat the last line's status.
		line = "builtin :"
	}
	text := make([]byte, 0, len(line))
	for _, b := range []byte(line) {
		if b < ' ' || b > '~' || b == '\\' {
			text = fmt.Appendf(text, `\x%02x`, b)
		} else {
			text = append(text, b)
		}
	}
	// The flag has bash check the syntax first. That costs a fork, so most lines are spared it.
	flag := '.'
	if mayLeaveHeredocOpen(line) || mayLeaveSubstitutionOpen(line) {
		flag = '?'
	}
	return fmt.Appendf(nil, "%c%10d%s", flag, len(text), text)
}

var (
	heredocOperator = regexp.MustCompile(`<<<|<<(-?)[ \t]*([^\s;&|<>()]+)`)
	unquote         = strings.NewReplacer(`"`, "", `'`, "", `\`, "")
)

func mayLeaveHeredocOpen(source string) bool {
	var open [][]string
	for line := range strings.SplitSeq(source, "\n") {
		if len(open) == 0 {
			if strings.Contains(line, "<<") {
				open = slices.DeleteFunc(heredocOperator.FindAllStringSubmatch(line, -1), func(m []string) bool { return m[0] == "<<<" })
			}
			continue
		}
		if stripsTabs := open[0][1] == "-"; stripsTabs {
			line = strings.TrimLeft(line, "\t")
		}
		if line == unquote.Replace(open[0][2]) {
			open = open[1:]
		}
	}
	return len(open) > 0
}

func mayLeaveSubstitutionOpen(source string) bool {
	depth := 0
	for i := 1; i < len(source); i++ {
		switch {
		case source[i] == '(' && (depth > 0 || strings.IndexByte("$<>", source[i-1]) >= 0):
			depth++
		case source[i] == ')' && depth > 0:
			depth--
		}
	}
	return depth > 0
}

func hasCommand(source string) bool {
	for line := range strings.Lines(source) {
		if line = strings.TrimLeft(line, " \t\n"); line != "" && line[0] != '#' {
			return true
		}
	}
	return false
}

// ReadStatus waits for a line's status. ok is false if the pipe ends without one, as when bash has
// died or been replaced by `exec`.
func ReadStatus(status io.Reader) (code int, ok bool) {
	_, err := fmt.Fscanf(status, "%d\n", &code)
	return code, err == nil
}
