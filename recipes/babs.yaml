# For babs init --container_config, with --processing_level subject. See docs/clusters.md.
input_datasets:
  fmriprep:
    origin_url: /path/to/the/fmriprep/datalad/dataset
    path_in_babs: inputs/data/fmriprep
    is_zipped: false
    # fMRIPrep output that BABS made is zipped. Then set is_zipped to true, name this data set as
    # its zips are named (sub-01_NAME-VERSION.zip), and give the folder inside them:
    # unzipped_path_containing_subject_dirs: fmriprep

bids_app_args:
  $SUBJECT_SELECTION_FLAG: --participant-label
  --atlas: Yeo114
  --nprocs: "1"

singularity_args:
  - --containall

all_results_in_one_zip: true
zip_foldernames:
  bids_ecgcn: 0-3-0

cluster_resources:
  interpreting_shell: /bin/bash
  hard_memory_limit: 4G
  hard_runtime_limit: "00:30:00"
  number_of_cpus: "1"

# Make datalad and singularity available here.
script_preamble: |
  source "${CONDA_PREFIX}"/bin/activate babs

job_compute_space: /tmp
