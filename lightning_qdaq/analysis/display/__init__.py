"""Results as people see them: tables, plots and the HTML report."""
