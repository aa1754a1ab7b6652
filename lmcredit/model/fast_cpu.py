from lmcredit.model.attachments import evaluating as evaluating
from lmcredit.model.attachments import redirected as redirected
