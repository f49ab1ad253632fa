package cli

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/deltabox/deltabox/internal/demo"
)

func demoCommand() *cobra.Command {
	return reporting(&cobra.Command{
		Use:   "demo",
		Short: "Wreck a running program and its files, and bring them back",
		Args:  arguments(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := interruptible(cmd)
			defer stop()
			story := cmd.OutOrStdout()
			if wantsJSON(cmd) {
				story = io.Discard
			}
			timings, err := demo.Run(ctx, clientOptions(cmd), story)
			if err != nil {
				return err
			}
			return report(cmd, timings, func(io.Writer) {})
		},
	})
}
