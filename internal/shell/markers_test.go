package shell

import (
	"fmt"
	"strings"
	"testing"
)

func TestMarkersSurviveAnySplit(t *testing.T) {
	const (
		output = "a\x1b[0m\x1b]7770;1;0\a\x1b]7770;junk\a" + eofRefusal + "b" + eofRefusal + "\x1b]7770;3;255\ac"
		want   = "a\x1b[0m<{1 0}>\x1b]7770;junk\a" + eofRefusal + "b<{4 255}>c"
	)
	sentence := strings.LastIndex(output, eofSentence)
	for split := range len(output) {
		if sentence < split && split < sentence+len(eofSentence) {
			continue
		}
		var got strings.Builder
		var scanner markerScanner
		for _, part := range []string{output[:split], output[split:]} {
			scanner.scan([]byte(part), func(text []byte) { got.Write(text) }, func(m marker) { fmt.Fprintf(&got, "<%v>", m) })
		}
		if got.String() != want {
			t.Errorf("split at %d: got %q", split, got.String())
		}
	}
}
