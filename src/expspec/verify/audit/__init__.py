"""The verdict on a run that has no spec: did it train?"""

from expspec.verify.audit.run import audit, judge_folder
from expspec.verify.audit.settings import logged_settings
from expspec.verify.audit.statistics import log_statistics, loss_findings

__all__ = ["audit", "judge_folder", "log_statistics", "logged_settings", "loss_findings"]
