package cli

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/deltabox/deltabox/client"
	"github.com/deltabox/deltabox/internal/doctor"
)

type doctorJSON struct {
	OK     bool           `json:"ok"`
	Checks []doctor.Check `json:"checks"`
}

func doctorCommand() *cobra.Command {
	return reporting(&cobra.Command{
		Use:   "doctor",
		Short: "Try each kernel feature, and give the remedy for any that is missing",
		Args:  arguments(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			checks := doctor.Run(client.Home())
			var missing []string
			var rows [][]any
			for _, check := range checks {
				rows = append(rows, []any{check.Status, check.Name, check.Detail})
				if check.Remedy != "" {
					rows = append(rows, []any{"", "", "remedy: " + check.Remedy})
				}
				if check.Status == doctor.Missing {
					missing = append(missing, check.Name)
				}
			}
			err := report(cmd, doctorJSON{len(missing) == 0, checks}, func(w io.Writer) { writeTable(w, rows) })
			if err == nil && len(missing) > 0 {
				err = fmt.Errorf("cannot run here without %s", strings.Join(missing, ", "))
			}
			return err
		},
	})
}
