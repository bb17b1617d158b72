"""Joins the coordinators of a job's nodes, so that the job gets one verdict."""
