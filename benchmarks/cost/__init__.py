"""What hangdoctor costs a healthy job. docs/cost.md gives the method."""
