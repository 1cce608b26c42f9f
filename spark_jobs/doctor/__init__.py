"""`psmesh doctor`: can this cluster run a mesh?"""

from spark_jobs.doctor.command import doctor

__all__ = ["doctor"]
