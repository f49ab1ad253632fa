// Command deltabox checkpoints and rolls back a sandbox's files and processes together.
package main

import (
	"os"

	"github.com/deltabox/deltabox/internal/cli"
)

func main() {
	os.Exit(cli.Main(os.Args[1:]))
}
