"""What every part needs: errors, files, tables and the values that people type."""
