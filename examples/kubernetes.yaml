# Put your own image, with groupcomm and train.py in it, in both places. Then:
#   groupcomm secret ./secret
#   kubectl create secret generic groupcomm --from-file=secret=./secret
#   kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: groupcomm
spec:
  selector: {app: groupcomm-driver}  # its cluster IP stays the same when the driver moves
  ports:
    - {name: control, port: 7570}
    - {name: http, port: 7571}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: groupcomm-driver
spec:
  serviceName: groupcomm
  selector:
    matchLabels: {app: groupcomm-driver}
  template:
    metadata:
      labels: {app: groupcomm-driver}
    spec:
      containers:
        - name: driver
          image: your-image
          command: [groupcomm, driver, --bind, "*:7570", --state, /state, --http, "*:7571"]
          env:
            - name: GROUPCOMM_SECRET
              valueFrom:
                secretKeyRef: {name: groupcomm, key: secret}
          livenessProbe:
            httpGet: {path: /health, port: 7571}
          volumeMounts:
            - {name: state, mountPath: /state}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed  # pod 2 is the task w2
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 5  # one pod's failures do not end the others
  podReplacementPolicy: Failed  # a name is free only once its holder has gone
  podFailurePolicy:
    rules:  # a preempted pod is replaced, and that does not count as a failure
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore
        onExitCodes: {operator: In, values: [75]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60  # time to reach a safe point
      containers:
        - name: task
          image: your-image
          command: [python, train.py]
          env:
            - {name: GROUPCOMM_DRIVER, value: "groupcomm:7570"}
            - {name: GROUPCOMM_MIN_TASKS, value: "4"}
            - {name: GROUPCOMM_PREEMPTION_CODE, value: "75"}  # 0 would count as done
            - name: GROUPCOMM_SECRET
              valueFrom:
                secretKeyRef: {name: groupcomm, key: secret}
