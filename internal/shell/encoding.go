package shell

import (
	"fmt"
	"io"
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
	return fmt.Appendf(nil, "%10d%s", len(text), text)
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
