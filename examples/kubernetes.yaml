# Put your own image, with groupcomm and train.py in it, in both places. Then:
#   groupcomm secret ./secret
#   kubectl create secret generic groupcomm --from-file=secret=./secret
#   kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: groupcomm
spec:
  clusterIP: None  # each driver has a name of its own, which follows it to a new node
  publishNotReadyAddresses: true
  selector: {app: groupcomm-driver}
  ports:
    - {name: control, port: 7570}
    - {name: http, port: 7571}
---
apiVersion: apps/v1
kind: StatefulSet  # a dead node's pod comes back once the node is deleted; the others take over
metadata:
  name: driver
spec:
  serviceName: groupcomm
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: groupcomm-driver}
  template:
    metadata:
      labels: {app: groupcomm-driver}
    spec:
      enableServiceLinks: false  # or the service would set variables named GROUPCOMM_...
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: groupcomm-driver}
      terminationGracePeriodSeconds: 60  # on SIGTERM it waits for tasks that are retiring
      containers:
        - name: driver
          image: your-image
          command: [groupcomm, driver, --bind, "*:7570", --http, "*:7571"]
          env:
            - name: GROUPCOMM_SECRET
              valueFrom:
                secretKeyRef: {name: groupcomm, key: secret}
          livenessProbe:
            httpGet: {path: /health, port: 7571}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed  # pod 2 is the task w2
  completions: 4
  parallelism: 4
  # One pod's failures do not end the others. Preemptions count too, so allow for many.
  backoffLimitPerIndex: 100
  # A dead node's pods stay Terminating for good. A podFailurePolicy would rule this setting out.
  podReplacementPolicy: TerminatingOrFailed
  template:
    spec:
      restartPolicy: Never
      topologySpreadConstraints:  # a node with half of the tasks would take the majority with it
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {job-name: train}
      enableServiceLinks: false  # or the service would set variables named GROUPCOMM_...
      tolerations:  # give up on a dead node after 30 s, and not after five minutes
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      terminationGracePeriodSeconds: 60  # time to reach a safe point
      containers:
        - name: task
          image: your-image
          command: [python, train.py]
          env:
            - {name: GROUPCOMM_DRIVER, value: "driver-0.groupcomm:7570,driver-1.groupcomm:7570,driver-2.groupcomm:7570"}
            - {name: GROUPCOMM_MIN_TASKS, value: "4"}
            - {name: GROUPCOMM_PREEMPTION_CODE, value: "143"}  # 0 would count as done
            - name: GROUPCOMM_SECRET
              valueFrom:
                secretKeyRef: {name: groupcomm, key: secret}
