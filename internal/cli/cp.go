package cli

import (
	"cmp"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/deltabox/deltabox/client"
)

func cpCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "cp SRC BOX:DST | BOX:SRC DST",
		Short: "Copy files into or out of a sandbox, as cp -a would",
		Args:  cobra.MatchAll(arguments(2, 2), oneSideInSandbox),
		RunE: connected(func(cmd *cobra.Command, daemon *client.Client, args []string) error {
			ctx, stop := interruptible(cmd)
			defer stop()
			from, source := splitLocation(args[0])
			into, target := splitLocation(args[1])
			if from != "" {
				return daemon.Sandbox(from).CopyOut(ctx, source, target)
			}
			return daemon.Sandbox(into).CopyIn(ctx, source, target)
		}),
	}
}

func oneSideInSandbox(_ *cobra.Command, args []string) error {
	from, _ := splitLocation(args[0])
	into, _ := splitLocation(args[1])
	if (from == "") == (into == "") {
		return errors.New("exactly one side of cp must be BOX:PATH; write a host name with a colon as ./a:b")
	}
	return nil
}

// splitLocation parts BOX:PATH. The sandbox is empty for a path on the host.
func splitLocation(location string) (sandbox, path string) {
	sandbox, path, found := strings.Cut(location, ":")
	if !found || sandbox == "" || sandbox[0] == '.' || strings.Contains(sandbox, "/") {
		return "", location
	}
	return sandbox, cmp.Or(path, "/")
}
