"""Arranges a diagnosed snapshot for the reports that draw it."""

from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Job
from hangdoctor.analysis.lineup import line_up
from hangdoctor.analysis.wait_picture import picture_waits
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.heap import collector_paused
from hangdoctor.model.overview import Overview, WaitPicture
from hangdoctor.model.snapshot import Snapshot


@collector_paused()
def overview_of(snapshot: Snapshot, diagnosis: Diagnosis) -> Overview:
    job = Job(snapshot)
    if job.is_mixed:  # ranks of several jobs would seem to wait for each other
        return Overview(WaitPicture())
    return Overview(picture_waits(WaitGraph(job), diagnosis), line_up(job, diagnosis))
