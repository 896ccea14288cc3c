"""Reading of experiment data from users' files and data frames, as `docs/files.md` specifies.

`leafwise.tabular.formats` parses a file into `Table` chunks; a data frame enters as one `Table`.
Each table then passes through these modules in order, and none imports a later one:

1. `column_roles`, `money_columns`, `planned_ad_sets`: find the column of each role.
2. `row_selection`, `ad_exports`: skip the rows that are not data; read the export's metadata.
3. `column_parser`, `trial_times`, `export_columns`: parse cells into arrays.
4. `unit_index`, `repeat_trials`, `row_validation`: reject duplicate units, mark repeat trials and
   correct excess conversions.
5. `observation_reader`: run stages 1 to 4 and return `Observations`.
6. `aggregation`, `file_series`: sum observations into `Counts`, and order several files.
"""

from leafwise.data.observations import Observations
from leafwise.files.observation_reader import history_from_frame, read_history

__all__ = ["Observations", "history_from_frame", "read_history"]
