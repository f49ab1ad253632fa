package shell

import (
	"bytes"
	"fmt"
)

// marker is a message from startup.sh, sent as an escape sequence amid the terminal's output.
type marker struct{ kind, status int }

const (
	markHide       = iota + 1 // what follows is plumbing
	markShow                  // what follows is for the user
	markPrompt                // a primary prompt is next
	markDetach                // the user has exited
	markUnfinished            // a half-typed command of several lines holds up the waiting line
)

const (
	markerStart = "\x1b]7770;"
	markerEnd   = "\a"
	markerLimit = len(markerStart + "9;255" + markerEnd)

	// eofRefusal, right before a prompt, is the only sign that bash gives of an ignored Ctrl-D.
	eofRefusal = eofSentence + "\r\n"
	// Bash writes this much at once.
	eofSentence = `Use "exit" to leave the shell.`
)

// markerScanner separates markers from text, however reads divide them.
type markerScanner struct{ held []byte }

func (s *markerScanner) scan(output []byte, text func([]byte), found func(marker)) {
	if len(s.held) > 0 {
		output = append(s.held, output...)
	}
	for from := 0; ; {
		at := bytes.Index(output[from:], []byte(markerStart))
		if at < 0 {
			break
		}
		at += from
		m, length := parseMarker(output[at:])
		if length == 0 {
			from = at + len(markerStart)
			continue
		}
		before := output[:at]
		if rest, refused := bytes.CutSuffix(before, []byte(eofRefusal)); refused && m.kind == markPrompt {
			before, m.kind = rest, markDetach
		}
		text(before)
		found(m)
		output, from = output[at+length:], 0
	}
	certain := undecidedFrom(output)
	text(output[:certain])
	s.held = bytes.Clone(output[certain:])
}

// parseMarker reads the marker that output starts with. Its length is 0 if there is no whole one.
func parseMarker(output []byte) (m marker, length int) {
	body, _, whole := bytes.Cut(output[:min(len(output), markerLimit)], []byte(markerEnd))
	if _, err := fmt.Sscanf(string(body), markerStart+"%d;%d", &m.kind, &m.status); err != nil || !whole {
		return marker{}, 0
	}
	return m, len(body) + len(markerEnd)
}

// undecidedFrom returns where the end of output may yet turn out to be a marker or a refused Ctrl-D.
func undecidedFrom(output []byte) int {
	end := len(output)
	if at := bytes.LastIndexByte(output, markerStart[0]); at >= 0 && end-at < markerLimit {
		if n := min(end-at, len(markerStart)); string(output[at:at+n]) == markerStart[:n] {
			end = at
		}
	}
	for n := len(eofSentence); n <= len(eofRefusal); n++ {
		if bytes.HasSuffix(output[:end], []byte(eofRefusal[:n])) {
			return end - n
		}
	}
	return end
}
