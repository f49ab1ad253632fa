package doctor

import (
	"os"
	"path/filepath"
	"testing"
)

func TestReleasesCompareAsNumbers(t *testing.T) {
	for release, want := range map[string]bool{
		"6.8.0-31-generic": true, "6.12.9+bpo-amd64": true, "7.0": true,
		"6.7.12": false, "5.15.0": false, "": false,
	} {
		if got := recentEnough(release); got != want {
			t.Errorf("recentEnough(%q) = %v", release, got)
		}
	}
}

func TestRunAgreesWithRequiredAndLeavesNothing(t *testing.T) {
	dir := t.TempDir()
	usable := true
	for _, check := range Run(filepath.Join(dir, "not", "made")) {
		usable = usable && check.Status != Missing
		if failed := check.Status == Missing || check.Status == Warning; failed != (check.Remedy != "") || check.Detail == "" {
			t.Errorf("incomplete: %+v", check)
		}
	}
	if err := Required(); (err == nil) != usable {
		t.Errorf("Required() = %v, but usable = %v", err, usable)
	}
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("left %v", left)
	}
}
